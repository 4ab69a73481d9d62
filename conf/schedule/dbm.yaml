# Deep Boltzmann machine.
title: dbm
steps: [rbm, dbm]
epochs: auto
order: layer
