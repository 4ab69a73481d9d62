# No logger. Results and reports do not require one.
name: none
