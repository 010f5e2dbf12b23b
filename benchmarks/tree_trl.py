"""TRL's CISPO forward and backward, to compare with."""

import copy
import tempfile

import torch
from datasets import Dataset
from datasets.table import InMemoryTable
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from benchmarks.tree_steps import MAX_IS_WEIGHT


class TrlStep:
    """`GRPOTrainer`'s loss on one row, with unsampled tokens masked as it masks tool results."""

    def __init__(self, model):
        self.model = copy.deepcopy(model)  # TRL patches the model's forward
        vocabulary = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, unk_token="<pad>"))
        with tempfile.TemporaryDirectory() as folder:
            self._trainer = GRPOTrainer(
                self.model,
                reward_funcs=lambda completions, **_: [0.0] * len(completions),
                args=GRPOConfig(
                    folder,
                    loss_type="cispo",
                    epsilon_high=MAX_IS_WEIGHT,
                    use_cpu=model.device.type == "cpu",
                    bf16=False,
                    activation_checkpointing=False,
                    report_to=[],
                ),
                train_dataset=Dataset(InMemoryTable.from_pydict({"prompt": ["unused"]}), fingerprint="unused"),
                processing_class=PreTrainedTokenizerFast(
                    tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>"
                ),
            )
        self.model.eval()  # in training mode the loss reads the state of a running loop

    def __call__(self, row):
        ids = torch.from_numpy(row.ids).to(self.model.device)[None]
        sampled = torch.zeros_like(ids)
        sampled[0, row.sampled] = 1
        prompt, completion = ids[:, : row.sampled[0]], ids[:, row.sampled[0] :]
        inputs = {
            "prompt_ids": prompt,
            "prompt_mask": torch.ones_like(prompt),
            "completion_ids": completion,
            "completion_mask": torch.ones_like(completion),
            "tool_mask": sampled[:, row.sampled[0] :],
            "advantages": torch.ones(1, device=ids.device),
            "old_per_token_logps": torch.zeros(completion.shape, device=ids.device),
            "num_items_in_batch": sampled.sum(),
        }
        self._trainer._compute_loss(self.model, inputs).backward()
