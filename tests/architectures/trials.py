"""What is tried on each architecture: `spola train` and `generate` on two ranks, against plain transformers."""

import copy
import itertools
import json
from functools import cached_property

import torch
import torch.distributed as dist
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import functional

import spola
from spola.generate.continuation import Continuation
from spola.generate.decoding import Decoder
from spola.generate.model import load
from spola.generate.source import find_source
from spola.kernels.quantised.rounding import quantise_reference
from spola.launch import launch
from spola.models.expert_layer import block_of, expert_layers
from spola.models.quantised.targets import targets
from tests.architectures.tiny import class_of, tiny_model
from tests.data.chats import write_records
from tests.train.runs import Runs

EXAMPLES = [("ab", "cdefg"), ("hij", "klmnopq"), ("rs", "tuvwxyzAB"), ("CDEF", "GH")]
_PROMPT, _NEW_TOKENS = list(b"The quick b"), 4
_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
_COEFFICIENT = 0.5


def text_model(model):
    return getattr(model, "thinker", model)


def _examples():
    """Each one's tokens [1, T], which end with the byte tokenizer's end token, and its prompt's length."""
    return [(torch.tensor([[*(prompt + answer).encode(), 0]]), len(prompt)) for prompt, answer in EXAMPLES]


def plain_step(model, balance=None):
    """The loss of the examples, each run alone, and their mean `balance(outputs, routing)`. Leaves the gradients."""
    model.zero_grad()
    labelled, total, balanced = sum(len(answer) + 1 for _, answer in EXAMPLES), 0, torch.zeros(())
    for tokens, start in _examples():
        routing = []
        hooks = [
            module.register_forward_pre_hook(
                lambda module, args, kwargs, seen=routing: seen.append((module, *[*args, *kwargs.values()][1:3])),
                with_kwargs=True,
            )
            for module in model.modules()
            if type(module).__name__.endswith("Experts") and hasattr(module, "has_gate")
        ]
        outputs = text_model(model)(input_ids=tokens, use_cache=False, output_router_logits=balance is not None)
        total += functional.cross_entropy(outputs.logits[0, start - 1 : -1], tokens[0, start:], reduction="sum")
        balanced = balanced + (balance(outputs, routing) if balance else 0)
        for hook in hooks:
            hook.remove()
    (total / labelled + _COEFFICIENT * balanced).backward()
    return total.item() / labelled, balanced.item()


def _trained(model):
    return [p for name, p in model.named_parameters() if p.grad is not None and not name.endswith(_BIASES)]


def assert_close(found, expected, what, tolerance=1e-4):
    assert abs(found - expected) <= tolerance * abs(expected), f"the {what} is {found}, not {expected}"


def assert_same_update(before, found, expected, tolerance=2e-3):
    """Each weight's change, against the size of that change. One that should not change keeps its bits."""
    before, found, expected = (model.state_dict() for model in (before, found, expected))
    largest = max(
        (expected[name].double() - before[name].double()).abs().max() for name in before if before[name].numel()
    )
    for name, start in before.items():
        if torch.equal(expected[name], start):
            assert not start.numel() or (found[name].double() - start.double()).abs().max() <= 1e-5 * largest, (
                f"{name} has changed"
            )
        else:
            error, size = (found[name] - expected[name]).abs().max(), (expected[name] - start).abs().max()
            limit = tolerance * size + 1e-5 * largest + 3e-7 * start.abs().max()
            assert error <= limit, f"the update of {name} is {error / size:.1%} off"


class Trials:
    """Each method whose name is in `CELLS` gives a word for the table, or None for a plain pass."""

    def __init__(self, kind, folder):
        self.kind, self.folder, self.source = kind, folder, folder / "source"
        tiny_model(kind).save_pretrained(self.source)
        write_records(folder / "data.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in EXAMPLES])

    def load(self, path, kind=None):
        model, report = (kind or class_of(self.kind)).from_pretrained(
            path, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), f"transformers reports {report}"
        return model.eval()

    @cached_property
    def plain(self):
        return self.load(self.source)

    @cached_property
    def stepped(self):
        """The loss, and the model after a step of SGD."""
        loss, _ = plain_step(model := copy.deepcopy(self.plain))
        torch.optim.SGD(_trained(model), lr=1).step()
        return loss, model

    def train(self, name, **flags):
        defaults = {"model": self.source, "from_scratch": None, "data": self.folder / "data.jsonl", "no_pack": True}
        defaults |= {"seq_len": 24, "global_batch": 4, "steps": 1, "optimizer": "sgd", "lr": 1, "decay": "none"}
        return Runs(
            self.folder, self.folder / name, **defaults | {"clip": 0, "balance": "none", "ranks": 2} | flags
        ).train()

    def exported(self, run, source=None):
        """The run's model, once its files are known to be laid out as the source's."""
        source, out = source or self.source, run.out / "model"
        theirs, ours = (load_file(folder / "model.safetensors") for folder in (source, out))
        assert ours.keys() == theirs.keys(), f"the keys differ in {sorted(ours.keys() ^ theirs.keys())[:3]}"
        assert all(ours[key].shape == theirs[key].shape for key in ours), "the shapes differ"
        theirs, ours = (_without_changes(json.loads((folder / "config.json").read_text())) for folder in (source, out))
        assert ours == theirs, (
            f"the config differs in {[key for key in ours | theirs if ours.get(key) != theirs.get(key)]}"
        )
        return self.load(out)

    def same_step(self, name, **flags):
        run, (loss, stepped) = self.train(name, **flags), self.stepped
        assert_close(run.column("loss")[0], loss, "loss")
        assert_same_update(self.plain, self.exported(run), stepped)
        return run

    def step(self):
        run = self.same_step("step")
        return None if "imbalance" in run.metrics()[0] else "whole"

    def scratch(self):
        """With a learning rate of 0, the export is the model whose loss and gradient the run gave."""
        run = self.train("scratch", from_scratch=True, lr=0)
        kind = getattr(transformers, json.loads(run.read("model/config.json"))["architectures"][0])
        loss, _ = plain_step(model := self.load(run.out / "model", kind))
        assert_close(run.column("loss")[0], loss, "loss")
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in _trained(model)])
        assert_close(run.column("grad_norm")[0], norm.item(), "gradient's norm", 1e-3)

    def lora(self):
        run = self.train("lora", lora=2)
        adapted, tokens = self.same_adapter(run), _examples()[2][0]
        with torch.no_grad():
            under_peft, merged = (
                text_model(model)(input_ids=tokens, use_cache=False).logits
                for model in (adapted.get_base_model(), self.exported(run))
            )
        assert (under_peft - merged).abs().max() <= 1e-4 * merged.abs().max(), "the merged model differs from PEFT's"

    def same_adapter(self, run):
        """The run's adapter under PEFT, once it is known to be one step of SGD there."""
        adapted = PeftModel.from_pretrained(
            self.load(self.source), run.out / "adapter", is_trainable=True, strict_adapter_check="error"
        ).eval()
        factors = {name: p for name, p in adapted.named_parameters() if "lora_B" in name}
        learnt = {name: p.detach().clone() for name, p in factors.items()}
        for factor in factors.values():
            factor.detach().zero_()
        assert_close(run.column("loss")[0], plain_step(adapted.get_base_model())[0], "loss")
        largest = max(factor.abs().max() for factor in learnt.values())
        assert largest > 0
        for name, factor in factors.items():
            error = (learnt[name] + (0 if factor.grad is None else factor.grad)).abs().max()
            assert error <= 2e-3 * learnt[name].abs().max() + 1e-5 * largest, f"{name} is off"
            factor.detach().copy_(learnt[name])
        return adapted

    def round_source(self):
        """Makes each matrix one that int8 holds exactly, so that the plain model is the reference for --quantize."""
        model = self.load(self.source)
        for weight, target in targets(model).items():
            for matrix in (
                (weight.detach().mT if target.is_transposed else weight.detach())
                if weight.ndim == 3
                else [weight.detach()]
            ):
                for _ in range(3):  # A scale is rounded too, so the first time may leave the largest code at 126.
                    matrix.copy_(quantise_reference(matrix, "int8").widen_reference())
        config = (self.source / "config.json").read_bytes()  # A class that serves several model types saves its own.
        model.save_pretrained(self.source)
        (self.source / "config.json").write_bytes(config)

    def quantised(self):
        (folder := self.folder / "rounded").mkdir()
        (rounded := Trials(self.kind, folder)).round_source()
        run = rounded.train("quantised", lora=2, quantize="int8")
        rounded.same_tokens({run.out: rounded.same_adapter(run).get_base_model()}, "int8")

    def packing(self):
        """Packed, the four samples are two passes over the examples, which have the same mean."""
        run = self.same_step("packing", no_pack=None)
        return None if run.column("epoch") == [2] else "off"

    def sharding(self):
        self.same_step("sharding", sharding=2, recompute=True)

    def tensor(self):
        self.same_step("tensor", tensor_parallel=2)

    def pipeline(self):
        self.same_step("pipeline", pipeline=2, recompute=True)

    def bfloat16(self):
        """From a source in that type. Rounding sends a few tokens to other experts, so only directions are compared."""
        tiny_model(self.kind).bfloat16().save_pretrained(source := self.folder / "narrow")
        run, before = self.train("bfloat16", model=source, dtype="bfloat16"), self.load(source)
        assert_close(run.column("loss")[0], plain_step(before)[0], "loss", 0.03)
        after = dict(self.exported(run, source).named_parameters())
        pairs = [
            ((p - after[name]).flatten(), p.grad.flatten())
            for name, p in before.named_parameters()
            if p.grad is not None
        ]
        cosine = functional.cosine_similarity(*(torch.cat(side) for side in zip(*pairs, strict=True)), 0)
        assert cosine > 0.8, f"the update's cosine is {cosine:.2f}"

    @cached_property
    def _has_own_balance(self):
        outputs = text_model(self.plain)(input_ids=_examples()[0][0], use_cache=False, output_router_logits=True)
        return getattr(outputs, "aux_loss", None) is not None

    def _routers(self, outputs, routing):
        """For each router with logits, its experts' probabilities [T, E] and how many tokens chose each [E]."""
        is_sigmoid = not self._has_own_balance and any(name.endswith(_BIASES) for name in self.plain.state_dict())
        for logits, (experts, ids, weights) in zip(
            outputs.router_logits, routing[-len(outputs.router_logits) :], strict=True
        ):
            count, logits = len(experts.down_proj), logits.flatten(0, -2)
            scores = (logits.sigmoid() if is_sigmoid else logits.exp())[:, :count]
            chosen = ids[weights != 0] if logits.shape[1] > count else ids.flatten()
            yield scores / scores.sum(1, keepdim=True), chosen.bincount(minlength=count).float(), ids.shape[1], experts

    def _same_balanced_steps(self, name, balances, **flags):
        run = self.train(name, balance=name, balance_coef=_COEFFICIENT, steps=len(balances), **flags)
        model = copy.deepcopy(self.plain)
        for balance, figures in zip(balances, run.metrics(), strict=True):
            loss, balanced = plain_step(model, balance)
            torch.optim.SGD(_trained(model), lr=figures["lr"]).step()
            assert_close(figures["loss"], loss, "loss")
            assert_close(figures["balance_loss"], balanced, "balance loss")
        assert_same_update(self.plain, self.exported(run), model)

    def sequence(self):
        def balance(outputs, routing):
            if self._has_own_balance:
                return outputs.aux_loss / len(EXAMPLES)
            probabilities, counts, *_ = zip(*self._routers(outputs, routing), strict=True)
            rows = torch.cat(probabilities)
            return (rows.mean(0) * sum(counts) / len(rows)).sum() * rows.shape[1] / len(EXAMPLES)

        self._same_balanced_steps("sequence", [balance])

    def global_(self):
        """The first step takes the load to be even, and the second takes the first one's."""
        loads, tokens = {}, sum(own.numel() for own, _ in _examples())

        def balance(is_first):
            def of_example(outputs, routing):
                terms = []
                for probabilities, counts, top_k, experts in self._routers(outputs, routing):
                    loads[experts] = loads.get(experts, 0) + counts * is_first
                    load = torch.ones_like(counts) if is_first else loads[experts]
                    terms.append((probabilities.sum(0) * load / load.sum()).sum() * top_k * len(counts) / tokens)
                return sum(terms) / len(terms)

            return of_example

        self._same_balanced_steps("global", [balance(True), balance(False)], lr=0.01)

    def resume(self):
        """From two ranks to one. AdamW turns a gradient that is only rounding into a full step, hence the mean."""
        run = self.train("resume", optimizer="adamw", lr=1e-3, steps=2, stop_after=1).train(stop_after=None, ranks=1)
        model = copy.deepcopy(self.plain)
        optimizer = torch.optim.AdamW(
            [p for name, p in model.named_parameters() if not name.endswith(_BIASES)], 1e-3, (0.9, 0.95), weight_decay=0
        )
        for figures in run.metrics():
            assert_close(figures["loss"], plain_step(model)[0], "loss", 1e-3)
            optimizer.step()
        assert run.column("resumed_from") == [None, 1]
        before, found, expected = (
            torch.nn.utils.parameters_to_vector(own.parameters()) for own in (self.plain, self.exported(run), model)
        )
        error = (found - expected).abs().sum() / (expected - before).abs().sum()
        assert error < 0.02, f"the weights are {error:.1%} off"

    def replay(self):
        """With the fused experts of one process, where the model has such, and on other tokens than the recording's."""
        tokens, others = torch.tensor([_PROMPT, _PROMPT[::-1]]), torch.arange(40, 62).view(2, -1)
        model, seen = text_model(copy.deepcopy(self.plain)), []
        with torch.no_grad():
            expected = model(input_ids=tokens, use_cache=False).logits
        model.set_experts_implementation("spola")
        with spola.record_routing(model) as routing:
            torch.testing.assert_close(model(input_ids=tokens, use_cache=False).logits, expected, atol=1e-4, rtol=1e-3)
        assert {ids.shape[:2] for ids in routing.values()} == {tokens.shape}, "the recording has another shape"
        with spola.replay_routing(model, routing):
            torch.testing.assert_close(model(input_ids=tokens, use_cache=False).logits, expected, atol=1e-4, rtol=1e-3)
        with spola.record_routing(model) as free:
            unforced = model(input_ids=others, use_cache=False).logits
        by_table = {
            name
            for name in routing
            if hasattr(getattr(block_of(model, name.partition("#")[0]), "gate", None), "tid2eid")
        }
        wanted = {name: (free if name in by_table else routing)[name] for name in routing}
        for name, layer in expert_layers(model).items():
            layer.module.register_forward_pre_hook(lambda _, args, name=name: seen.append((name, *args[1:3])))
        with spola.replay_routing(model, wanted), spola.record_routing(model) as taken:
            (forced := model(input_ids=others, use_cache=False).logits).square().sum().backward()
        assert not torch.allclose(forced, unforced), "the replay changes nothing"
        torch.testing.assert_close(dict(taken), wanted)
        for name, ids, weights in {entry[0]: entry for entry in reversed(seen) if len(entry) == 3}.values():
            is_expert = wanted[name].view_as(ids) < expert_layers(model)[name].num_experts
            assert torch.equal(ids[is_expert], wanted[name].view_as(ids)[is_expert]), f"{name} gets other experts"
            assert weights.requires_grad, f"the router of {name} gets no gradient"
            assert weights[is_expert].all(), f"{name} gives a replayed expert no weight"

    def generate(self):
        """The source, and the adapter if LoRA has left one."""
        models = {self.source: self.plain}
        if (self.folder / "lora/model/config.json").exists():
            models[self.folder / "lora/adapter"] = self.load(self.folder / "lora/model")
        self.same_tokens(models)

    def same_tokens(self, models, quantize=None):
        found = launch(_generate, list(map(str, models)), quantize, ranks=2, backend="spola")
        cases = itertools.product(models.values(), _prompts(quantize))
        for tokens, (model, prompt) in zip(found, cases, strict=True):
            with torch.no_grad():
                options = {
                    "max_new_tokens": _NEW_TOKENS,
                    "do_sample": False,
                    "eos_token_id": tokens[-1] if len(tokens) < _NEW_TOKENS else -1,
                }
                expected = text_model(model).generate(
                    torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt), dtype=torch.int64), **options
                )
            assert tokens == expected[0, len(prompt) :].tolist(), (
                f"it writes {tokens}, not {expected[0, len(prompt) :].tolist()}"
            )


def _prompts(quantize):
    return [_PROMPT] if quantize else [_PROMPT, _PROMPT[3:8]]


def _generate(names, quantize):
    models = (load(find_source(name, is_quantised=bool(quantize)), quantize=quantize) for name in names)
    written = []
    for model in models:
        begun = [Continuation(model, one, max_new_tokens=_NEW_TOKENS, do_sample=False) for one in _prompts(quantize)]
        written += [done.tokens for done in Decoder(model).decode(begun, 2)]
    dist.barrier()
    return written


def _without_changes(fields):
    """A run adds the byte tokenizer's end token, and may change the type."""
    return {
        name: _without_changes(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in ("eos_token_id", "dtype")
    }


CELLS = {
    "Step": Trials.step,
    "New": Trials.scratch,
    "LoRA": Trials.lora,
    "Packing": Trials.packing,
    "Sharding": Trials.sharding,
    "Tensor": Trials.tensor,
    "Pipeline": Trials.pipeline,
    "bfloat16": Trials.bfloat16,
    "Sequence": Trials.sequence,
    "Global": Trials.global_,
    "Resume": Trials.resume,
    "Generate": Trials.generate,
    "Quantised": Trials.quantised,
    "Replay": Trials.replay,
}
