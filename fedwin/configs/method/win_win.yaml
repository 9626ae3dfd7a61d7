name: win_win
