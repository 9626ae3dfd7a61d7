name: ibn_b
keep_last: 2
