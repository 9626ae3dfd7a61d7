# The WIN paper's loss in the stem and first stage; averaged BN in the last three.
name: win_win
keep_last: 3
