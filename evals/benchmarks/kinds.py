"""The kinds of task that a user's file can make, beside the harness's output types."""

MATHS, PAIRS, TRANSLATIONS, INSTRUCTIONS = "final_answer", "minimal_pairs", "translations", "instructions"
TEXTS = "loglikelihood_rolling"
IN_LANGUAGE_AND_ENDED, ENDED = "in_language_and_ended", "ended"
REPLY_METRICS = (IN_LANGUAGE_AND_ENDED, "in_language", ENDED)  # of instructions
NO_LID = "none"  # as --lid-model: replies are scored only for their end
