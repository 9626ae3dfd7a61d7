defaults: [fedwin, _self_]
name: fedwin_plus
