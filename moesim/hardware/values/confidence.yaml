half_width: 0.12
measured: []
