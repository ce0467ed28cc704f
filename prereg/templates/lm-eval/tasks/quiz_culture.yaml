task: quiz_culture
tag: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: suite.jsonl}}
test_split: test
process_docs: !function subjects.select_culture
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
