# Does model b beat model a on the same items? Lock this plan, and then import your results:
#   prereg lock && prereg import . results.csv && prereg verdict
# The example rows are real: SmolLM2-360M-Instruct (a) and SmolLM2-135M-Instruct (b) on multiple
# choice, without their chat template.
prereg: 1
title: B beats A
seed: 2027

runs:
  eval:
    task: import
    # Items of one cluster are alike, and are resampled together. Without it, each is its own.
    items: {path: items.csv, id: item, cluster: topic}
    # The results have a row for each item and model, with the columns item, model and correct.
    factors: {model: [a, b]}
    measures: [correct]

families:
  primary:
    run: eval
    tests:
      - name: gain
        statistic: mean
        measure: correct
        where: {model: b}
        minus: {model: a} # paired on the item
  accuracy:
    run: eval
    tests:
      - {name: accuracy, measure: correct, for_each: model, test: none}

gates:
  b_wins:
    families: [primary]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
    # A miss that still allows a gain of two points is inconclusive, and not a failure.
    inconclusive_if: [ci_high > 0.02]
