# Does the second model beat the first on a suite of three lm-eval tasks? prereg starts lm-eval
# itself, once for each model:
#   pip install lm-eval accelerate && prereg lock && prereg run && prereg report
# The questions and their answers are model-labelled.
prereg: 1
title: SmolLM2 beats DistilGPT2 on the quiz suite
seed: 2027

runs:
  suite:
    task: command
    # lm-eval numbers the documents of each task from 0, so an item's id has both parts.
    items: {path: suite.jsonl, id: [task, doc_id], cluster: topic}
    factors:
      model: [distilbert/distilgpt2, HuggingFaceTB/SmolLM2-135M-Instruct]
    measures: [acc]
    # The arguments run without a shell, in the study directory. For a GPU, change the device.
    command: [lm_eval, --model, hf, --model_args, "pretrained={model},dtype=float32",
              --device, cpu, --batch_size, "16", --include_path, tasks, --tasks, "{item_tasks}",
              --samples, "{item_ids_by_task}", --log_samples, --output_path, "{output_directory}"]
    for_each: [model]
    files: [tasks] # hashed into the lock and copied into the record
    expect: # compared with what each log says about itself
      - {num_fewshot: 0}

families:
  primary:
    run: suite
    tests:
      - name: macro_gain
        measure: acc
        where: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
        minus: {model: distilbert/distilgpt2}
        statistic_per: task # each task has the same weight; without this key, each item has
  accuracy:
    run: suite
    tests:
      - {name: accuracy, measure: acc, for_each: [model, task], test: none}

gates:
  wins:
    families: [primary]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
