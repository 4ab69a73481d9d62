_target_: custom_objective.WinnersTakeAll
winners: 16
lr: 0.01
