# Your own module, from samples to features. Add its arguments as +model.NAME=VALUE.
_target_: ???  # with `model=module`, a function or class that returns a module from samples to features
visible: auto
