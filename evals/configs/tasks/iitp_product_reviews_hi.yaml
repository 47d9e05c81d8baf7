# The sentiment of product reviews. By Akhtar et al. at IIT Patna, as published in IndicGLUE.
task: iitp_product_reviews_hi
include: _classes_yaml
dataset_path: ai4bharat/indic_glue
dataset_name: iitp-pr.hi
process_docs: !function prompts.review_sentiment
