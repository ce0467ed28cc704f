"""An oracle for the tasks: transformers alone, one sequence at a time."""

import torch
import transformers


class PlainModel:
    def __init__(self, directory, adapter=None):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(directory).eval()
        self.layers = self.model.model.layers
        if adapter:
            import peft

            self.model = peft.PeftModel.from_pretrained(self.model, adapter).eval()

    def encode(self, text):
        return self.tokenizer(text)["input_ids"]

    @torch.no_grad()
    def forward(self, ids, shifts=None, position=-1):
        """Return all logits, and each layer's output at `position`, where `shifts` are added."""
        states = []

        def edit_output(module, inputs, output):
            output[0, position] += torch.as_tensor((shifts or {}).get(len(states), 0.0)).float()
            states.append(output[0, position].clone())

        handles = [layer.register_forward_hook(edit_output) for layer in self.layers]
        logits = self.model(torch.tensor([ids])).logits[0]
        for handle in handles:
            handle.remove()
        return logits.double(), torch.stack(states).double().numpy()

    def compute_log_probs(self, prompt, sequence, shifts=None):
        """Return the log-probability of each token of `sequence` after `prompt`. Both are ids."""
        logits, _ = self.forward(sequence, shifts, len(prompt) - 1)
        log_probs = logits.log_softmax(1)
        return [log_probs[n - 1, sequence[n]].item() for n in range(len(prompt), len(sequence))]

    def generate(self, ids, count):
        output = self.model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
        return output[0, len(ids) :].tolist()
