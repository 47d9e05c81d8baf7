# Entrance exams of USP and Unicamp. BLUEX by Almeida et al., without images as published by Eduardo Garcia.
task: bluex
include: _exam_yaml
dataset_path: eduagarcia-temp/BLUEX_without_images
