"""Evaluation through lm-evaluation-harness, and reports on its scores.

benchmarks/ turns a language, a name or a file into a task of the harness, and scoring/ finds the models and runs it.
results/ has the output folder and the statistics, reporting/ the tables and plots, selection/ the criteria for tasks,
and judging/ the judge. configs/tasks/ has the tasks that the harness lacks. Their schemas come from loading scripts and
from public code that reads them. They leave out withdrawn exam questions, and CALAME's row without a last word.
"""
