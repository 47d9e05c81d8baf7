# Brazil's national secondary school exam. ENEM Challenge by Silveira and Mauá, as published by Eduardo Garcia.
task: enem
include: _exam_yaml
dataset_path: eduagarcia/enem_challenge
