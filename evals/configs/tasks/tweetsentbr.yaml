# The sentiment of tweets. TweetSentBR by Brum and Nunes: the part that Eduardo Garcia published.
task: tweetsentbr
include: _classes_yaml
dataset_path: eduagarcia/tweetsentbr_fewshot
process_docs: !function prompts.tweet_sentiment
