def check_constant(name, value):
    return name, float(value)
