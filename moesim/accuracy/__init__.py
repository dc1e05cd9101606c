"""How right it is: validation against measurements, and calibration to them."""
