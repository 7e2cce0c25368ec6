# Wine quality: white wines are the source, and 100 labelled red wines the target.
# Give data.path=FOLDER, the folder of winequality-red.csv and winequality-white.csv.
experiment: wine
data:
  name: table
  label_column: quality
  threshold: 7
  target_task: winequality-red
  train_size: 100
  duplicates: drop
threat: {name: linf, eps: 0.1, units: std}
representation: mlp
algorithm:
  name: mtrl
  source: {objective: certified, class_weight: balanced}
  target: {objective: certified, class_weight: balanced}
