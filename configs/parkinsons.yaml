# Parkinson's telemonitoring: one subject's first 40 recordings predict the later ones.
# The other 41 subjects are the sources. A constant is hard to beat: see the "best constant" row.
# Give data.path=FILE, the file parkinsons_updrs.data.
experiment: parkinsons
data:
  name: table
  label_column: total_UPDRS
  task_column: "subject#"
  target_task: 1
  drop: [motor_UPDRS, age, sex]  # part of the label, and two columns that a subject never changes
  time_column: test_time
  train_size: 40
threat: {name: linf, eps: 0.1, units: std}
representation: mlp
evaluation: {tolerance: 5}
