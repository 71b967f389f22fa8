"""The baseline: a stock Transformers + PEFT loop on padded batches, and dense Subspace-Reg.

A row is (ids, marks, target), with ids and marks for each sequence, as in `subspace_fl.tasks`.
"""

from itertools import combinations

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

AUTO_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "encoder-choice": "AutoModelForMultipleChoice",
    "causal-choice": "AutoModelForCausalLM",
    "instruction": "AutoModelForCausalLM",
}


class Stock:
    def __init__(self, name, kind, *, dtype=torch.float32, device="cpu", rank=8, dropout=0.0):
        self.kind, self.dtype, self.device = kind, dtype, device
        options = {"num_labels": 77} if kind == "classification" else {}
        base = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained(
            name, dtype=dtype, use_kernels=False, **options
        )
        task_type = "CAUSAL_LM" if base.can_generate() else "SEQ_CLS"
        lora = LoraConfig(
            task_type=task_type,
            r=rank,
            lora_alpha=16,
            lora_dropout=dropout,
            target_modules="all-linear",
        )
        self.model = get_peft_model(base, lora).to(device)
        self.layers = [module for module in self.model.modules() if isinstance(module, LoraLayer)]

    def factors(self):
        return [(m.lora_B["default"].weight, m.lora_A["default"].weight) for m in self.layers]

    def train(self, batches, rows_at_once, rate=1e-4, penalty=None):
        """One optimiser step for each batch, whose gradient is summed over `rows_at_once` rows."""
        self.model.train()
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0, fused=True)
        for batch in batches:
            count = (
                sum(int(row[1][0].sum()) for row in batch)
                if self.kind == "instruction"
                else len(batch)
            )
            for start in range(0, len(batch), rows_at_once):
                (self.summed_loss(batch[start : start + rows_at_once]) / count).backward()
            if penalty:
                penalty().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, rows, rows_at_once):
        self.model.eval()
        starts = range(0, len(rows), rows_at_once)
        return sum(self.summed_loss(rows[start : start + rows_at_once]) for start in starts).item()

    def summed_loss(self, rows):
        ids = self._padded(
            [part for row in rows for part in row[0]], self.model.config.pad_token_id or 0
        )
        mask = self._padded([[1] * len(part) for row in rows for part in row[0]], 0)
        targets = torch.tensor([row[2] for row in rows], device=self.device)
        if self.kind == "encoder-choice":
            ids, mask = (part.view(len(rows), -1, part.shape[-1]) for part in (ids, mask))
        with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
            cache = {"use_cache": False} if "Causal" in AUTO_CLASSES[self.kind] else {}
            logits = self.model(input_ids=ids, attention_mask=mask, **cache).logits.float()
        if cache:
            marks = self._padded([part for row in rows for part in row[1]], 0).roll(-1, 1)
            labels = ids.roll(-1, 1).masked_fill(marks == 0, -100)
            losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            if self.kind == "instruction":
                return losses.sum()
            logits = -(losses.view_as(ids).sum(1) / marks.sum(1)).view(len(rows), -1)
        return cross_entropy(logits, targets, reduction="sum")

    def _padded(self, sequences, value):
        tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.device)


def dense_round(stock, clients, rows_at_once, mu=0.05, alpha=0.01, decay=1e-5, scale=2.0):
    """A Subspace-Reg round with its cosines and overlap. `clients` holds each client's batches."""
    start = [(b.detach().clone(), a.detach().clone()) for b, a in stock.factors()]
    references = [scale * b @ a for b, a in start]

    def penalty():
        terms = (
            mu * (scale * b @ a - reference).square().sum()
            + alpha * (b - b_g).square().sum()
            + decay * (a.square().sum() + b.square().sum())
            for (b, a), (b_g, _), reference in zip(stock.factors(), start, references, strict=True)
        )
        return sum(terms) / (2 * len(start))

    results = []
    for batches in clients:
        for (b, a), (b_g, a_g) in zip(stock.factors(), start, strict=True):
            b.data, a.data = b_g.clone(), a_g.clone()
        stock.train(batches, rows_at_once, penalty=penalty)
        results.append([(b.detach().clone(), a.detach().clone()) for b, a in stock.factors()])

    new_factors, diagnostics = [], []
    for pairs in zip(*results, strict=True):
        updates, rank = [b @ a for b, a in pairs], pairs[0][1].shape[0]
        u, s, vt = torch.linalg.svd(sum(updates) / len(updates), full_matrices=False)
        new_factors.append((u[:, :rank].clone(), s[:rank, None] * vt[:rank]))
        diagnostics += [(x * y).sum() / x.norm() / y.norm() for x, y in combinations(updates, 2)]
        diagnostics += [(torch.linalg.qr(b).Q.T @ u[:, :rank]).norm() for b, _ in pairs]
    return new_factors, diagnostics
