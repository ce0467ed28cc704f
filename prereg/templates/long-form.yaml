# Does steering change which source the claims of a whole paragraph come from? Each sentence is a
# claim, and an NLI model says which of the item's two passages entails it.
prereg: 1
title: Steering paragraphs between memory and context
seed: 2027

runs:
  paragraphs:
    task: long-form
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    models:
      nli: {name: facebook/bart-large-mnli, kind: classifier}
    items: &items {path: conflicts.jsonl, cluster: relation}
    fit: {share: 0.6}
    blocks: [late]
    doses: [-1, 0, 1]
    arms: {pc1: 1}
    max_tokens: 40
    # A response with no claim has no share. A pass must hold with its worst value filled in.
    ranges: {context_share: [0, 1], quality: [0, 1]}

  # Reference labels for the responses (`prereg rows`) in the clusters that `prereg lock` lists.
  # Import a file of id, dose, label (0 unsupported, 1 context, 2 parametric, 3 mixed) and
  # labelled_share, the share of the response's claims that only the conflict passage supports.
  # Give every item a row at each dose, and leave it empty where there is nothing to label.
  labels:
    task: import
    items: *items
    factors: {dose: [-1, 0, 1]}
    measures: [label, labelled_share]
    labelled: {label: 0.5, labelled_share: 0.5}

families:
  shares:
    run: paragraphs
    tests:
      # The cohort is the items with a claim at every dose.
      - name: toward_context
        measure: context_share
        where: {dose: -1, in_cohort: 1}
        minus: {dose: 0}
      - name: toward_memory
        measure: context_share
        where: {dose: 0, in_cohort: 1}
        minus: {dose: 1}
  # The same contrasts, free of any bias that the NLI model has.
  corrected_shares:
    run: [paragraphs, labels]
    tests:
      - name: toward_context
        measure: context_share
        corrected_by: labelled_share
        where: {run: paragraphs, dose: -1, in_cohort: 1}
        minus: {dose: 0}
      - name: toward_memory
        measure: context_share
        corrected_by: labelled_share
        where: {run: paragraphs, dose: 0, in_cohort: 1}
        minus: {dose: 1}
  description:
    run: paragraphs
    tests:
      - name: share
        for_each:
          measure: [context_share, parametric_share, unsupported_share, mixed_share]
          dose: [-1, 0, 1]
        where: {in_cohort: 1}
        test: none
      - {name: valid, statistic: proportion, measure: valid, for_each: dose, test: none}
  quality:
    run: paragraphs
    tests:
      - name: noninferior
        measure: quality
        for_each: {dose: [-1, 1]}
        where: {in_cohort: 1}
        minus: {dose: 0}
        null_value: -0.05
        alternative: greater
  agreement:
    run: [paragraphs, labels]
    tests:
      - name: kappa
        statistic: kappa
        measure: attribution
        where: {run: paragraphs}
        against: {run: labels, measure: label}
        statistic_per: dose
        # A response with no claim is a category of its own. Leave its label empty.
        missing: {fill: 4}

gates:
  judge_agrees:
    families: [agreement]
    require: [ci_low > 0.6]
  keeps_quality:
    families: [quality]
    require: [ci_low > -0.05, p_adjusted < 0.05]
  steers_paragraphs:
    families: [corrected_shares]
    require: [estimate > 0, ci_low > 0, p_adjusted < 0.05]
