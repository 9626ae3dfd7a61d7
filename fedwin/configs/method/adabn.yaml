name: adabn
