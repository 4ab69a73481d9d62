# Two dense layers, for any data.
hidden: dense
activation: auto
visible: auto
