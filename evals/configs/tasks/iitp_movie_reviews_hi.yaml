# The sentiment of movie reviews. By Akhtar et al. at IIT Patna, as published in IndicGLUE.
task: iitp_movie_reviews_hi
include: _classes_yaml
dataset_path: ai4bharat/indic_glue
dataset_name: iitp-mr.hi
process_docs: !function prompts.review_sentiment
