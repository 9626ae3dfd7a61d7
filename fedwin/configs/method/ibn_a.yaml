name: ibn_a
keep_last: 1
