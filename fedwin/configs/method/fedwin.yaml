name: fedwin
keep_last: 1
