# Brazil's bar exam. Collected by Delfino et al., as published by Eduardo Garcia.
task: oab_exams
include: _exam_yaml
dataset_path: eduagarcia/oab_exams
