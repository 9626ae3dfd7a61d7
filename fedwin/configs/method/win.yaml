name: win
