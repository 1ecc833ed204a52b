"""A large contrastive batch that is replayed in chunks gives the full batch's gradient.

GradCache is tested by its call sequence, and sentence-transformers with the real package.
"""

import contextlib
import copy
import functools
import tempfile

import pytest
import torch
import torch.distributed as dist
from support.grad_cache import cached_step, contrastive, gathered
from support.oracle import WIDTH, Stack, Twins, batch, loss_of, owned, wrap
from support.ranks import on_ranks
from torch import nn

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only

BATCH, SCALE = 12, 256.0
# Some gradients are zero but for rounding, and Adam would scale that up to lr with its usual eps.
ADAM = {"lr": 1e-2, "eps": 1e-3}
# Of the gradient's norm: 32 roundings in either format, through the layers and back.
TOLERANCE = {False: 32 * 2**-24, True: 32 * 2**-11}
SETUPS = {
    # Whose optimizer, whose scaler, and what is in fp16.
    "stock": ("torch", None, None),
    "sharded": ("sharded", "own", None),
    "stock autocast": ("torch", "torch", "autocast"),
    "whole autocast": ("whole", "torch", "autocast"),
    "whole fp16": ("whole", "own", "weights"),
    "sharded fp16": ("sharded", "own", "weights"),
}


def optimizer_and_scaler(params, setup):
    kind, whose, fp16 = SETUPS[setup]
    if kind == "torch":
        optimizer = torch.optim.AdamW(params, **ADAM)
    else:
        scale = gradbuf.optim.DynamicLossScale(initial=SCALE) if fp16 and whose == "own" else None
        optimizer = gradbuf.optim.AdamW(params, **ADAM, loss_scale=scale, shard=kind == "sharded")
    if whose == "own":
        return optimizer, optimizer.scaler
    return optimizer, torch.amp.GradScaler("cpu", init_scale=SCALE, enabled=whose == "torch")


def assert_gradients(params, twins, fp16):
    """The twins have this rank's share of the loss, or all of it."""
    errors, norms = [], []
    for param, twin in zip(params, twins, strict=True):
        assert (param.grad is None) == (twin.grad is None)
        if twin.grad is not None:
            dist.all_reduce(twin.grad.div_(dist.get_world_size()))
            errors.append(owned(param, param.main_grad - twin.grad).norm())
            norms.append(twin.grad.norm())
    error = torch.stack(errors).norm() / torch.stack(norms).norm()
    print("error", fp16, error.item())
    assert error < TOLERANCE[bool(fp16)]


def finish_step(optimizer, scaler):
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def assert_same_training(rank, ours, theirs, start, fp16):
    ours, theirs, start = (nn.utils.parameters_to_vector(p) for p in (ours, theirs, start))
    print("difference", fp16, (ours - theirs).abs().max().item())
    # Of the distance travelled. In fp16, a weight's last bit can change how its cast rounds.
    assert (ours - theirs).norm() < (1e-2 if fp16 else 1e-4) * (theirs - start).norm()
    rank.assert_same_everywhere([ours])


class Tower(Stack):
    """Its last layer is a head that is never used."""

    def __init__(self):
        super().__init__(3)

    def forward(self, x):
        return 2 * super().forward(x, [0, 1])


def pairs(rank, step):
    queries = rank.randn(BATCH, WIDTH, seed=step)
    return queries, queries + rank.randn(BATCH, WIDTH, seed=100 + step) / 2


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("towers", [1, 2])
@on_ranks(2)
def test_grad_cache_gives_the_full_batch_gradient(rank, setup, towers):
    kind, _, fp16 = SETUPS[setup]
    modules = nn.ModuleList(Tower() for _ in range(towers))
    models = list(map(wrap, modules.half() if fp16 == "weights" else modules))
    optimizer, scaler = optimizer_and_scaler(modules.parameters(), setup)
    plain = nn.ModuleList(Tower() for _ in range(towers)).double()
    # The last of each case is the ranks' chunk sizes.
    cases = [
        (True, contrastive, [4, 4]),
        (True, gathered, [BATCH, 5]),
        (False, contrastive, [6, 6]),
        (False, gathered, [5, BATCH]),
    ]
    for step, (no_sync, loss_fn, sizes) in enumerate(cases):
        syncs = models[0].report().syncs
        batches = pairs(rank, step)
        both = [models[0], models[-1]]
        cached_step(both, batches, sizes[rank.index], loss_fn, no_sync, scaler, fp16 == "autocast")
        if no_sync:
            assert models[0].report().syncs - syncs == 2 // towers
        elif sizes[0] != sizes[1] and not (kind != "torch" and fp16 == "weights"):
            # Ranks sync once a chunk. Only the optimizer's own scaler finishes for them.
            for model in models:
                model.finish_grad_sync()
        scaler.unscale_(optimizer)

        plain.load_state_dict(modules.state_dict())
        plain.zero_grad()
        if loss_fn is gathered:
            batches = [torch.cat(rank.gather(side)) for side in batches]
        contrastive(plain[0](batches[0]), plain[-1](batches[1])).backward()
        assert_gradients(modules.parameters(), plain.parameters(), fp16)
        finish_step(optimizer, scaler)
    rank.assert_same_everywhere(modules.parameters())


@pytest.mark.parametrize(
    ("setup", "towers", "no_sync"),
    [("stock", 1, True), ("sharded", 2, False), ("stock autocast", 2, True)],
)
@on_ranks(2)
def test_grad_cache_trains_as_with_torch_ddp(rank, setup, towers, no_sync):
    fp16 = SETUPS[setup][2]
    start = nn.ModuleList(Tower() for _ in range(towers))
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    torchs = functools.partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    stock = "stock autocast" if fp16 else "stock"
    for modules, wrapper, name in [
        (ours, gradbuf.DistributedDataParallel, setup),
        (theirs, torchs, stock),
    ]:
        models = list(map(wrapper, modules))
        optimizer, scaler = optimizer_and_scaler(modules.parameters(), name)
        # torch needs as many syncs on every rank.
        size = [6, BATCH][rank.index] if modules is ours and name == "sharded" else 6
        for step in range(20):
            both = [models[0], models[-1]]
            cached_step(both, pairs(rank, step), size, gathered, no_sync, scaler, bool(fp16))
            finish_step(optimizer, scaler)
    assert_same_training(rank, ours.parameters(), theirs.parameters(), start.parameters(), fp16)


@on_ranks(2)
def test_the_example_lowers_its_loss(rank):
    from examples import gradient_caching

    losses = gradient_caching.main()
    assert losses[-1] < losses[0] / 4


def replay_in_hook(replay):
    loss = torch.zeros((), requires_grad=True)
    loss.register_hook(torch.enable_grad()(lambda grad: replay()))
    loss.backward()


@pytest.mark.parametrize("setup", ["plain", "late", "sharded", "staged"])
@pytest.mark.parametrize("path", ["wrapper", "module", "checkpointed"])
@on_ranks(2)
def test_the_last_of_several_backwards_in_one_hook_syncs(rank, setup, path):
    twins = Twins(rank, Stack(3), setup)

    def replay(model, step):
        # A rank has from one to three chunks, and its last leaves a layer out.
        chunks = (step + rank.index) % 3 + 1
        for chunk in range(chunks):
            last = chunk == chunks - 1
            with contextlib.nullcontext() if last else model.no_sync():
                called = model.module if path == "module" else model
                route = [0, 2] if last else None
                x = batch(rank, 3 * step + chunk)
                loss_of(called(x, route, reentrant=path == "checkpointed")).backward()

    reports = twins.train(lambda model, step: replay_in_hook(lambda: replay(model, step)))
    assert [report.syncs for report in reports] == [1, 2, 3, 4]
    # Under shard_grads the first chunk has launched the buckets.
    if path == "wrapper" and setup != "staged":
        assert not any(report.late for report in reports)
        assert all(bucket.left_early for report in reports for bucket in report.buckets)


@functools.cache
def _encoder():
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer, models
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    words = {str(index): index for index in range(32)}
    shape = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 8}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), **layers, **shape, **dropout)
    tokenizer = Tokenizer(models.WordLevel(words, "1"))
    with tempfile.TemporaryDirectory() as own:
        # transformers saves on rank 0 alone.
        folders = [own]
        dist.broadcast_object_list(folders)
        BertModel(config).save_pretrained(folders[0])
        if dist.get_rank() == 0:
            PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0").save_pretrained(own)
        dist.barrier()
        model = SentenceTransformer(folders[0], device="cpu", local_files_only=True)
        dist.barrier()
    return model.train()


def encoder():
    return copy.deepcopy(_encoder())


def sentences(rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank.index)
    columns = torch.randint(1, 32, (2, BATCH, 5), generator=generator)
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in columns]


def cached_loss(model, chunk_size, gather=False):
    from sentence_transformers.sentence_transformer import losses

    loss = losses.CachedMultipleNegativesRankingLoss(
        model.module, mini_batch_size=chunk_size, gather_across_devices=gather
    )
    loss.model = model
    return loss


@pytest.mark.parametrize("setup", SETUPS)
@on_ranks(2)
def test_a_cached_loss_gives_the_full_batch_gradient_in_one_sync(rank, setup):
    from sentence_transformers.sentence_transformer import losses

    fp16 = SETUPS[setup][2]
    module, plain = encoder().half() if fp16 == "weights" else encoder(), encoder().double()
    # The library reads more of torch's attributes with static_graph.
    model = gradbuf.DistributedDataParallel(
        module, bucket_cap_mb=0.005, static_graph=setup == "stock"
    )
    optimizer, scaler = optimizer_and_scaler(model.parameters(), setup)
    # Gathering, the loss has a collective of its own for each chunk.
    cases = [([4, 4], True, 1), ([5, BATCH], False, 1), ([4, 6], False, 2)]
    for step, (sizes, gather, microbatches) in enumerate(cases):
        plain.load_state_dict(module.state_dict())
        plain.zero_grad()
        cached = cached_loss(model, sizes[rank.index], gather)
        full = losses.MultipleNegativesRankingLoss(plain, gather_across_devices=gather)
        for left in reversed(range(microbatches)):
            with model.no_sync() if left else contextlib.nullcontext():
                with torch.autocast("cpu", torch.float16, enabled=fp16 == "autocast"):
                    loss = cached(sentences(rank, step + left), None)
                scaler.scale(loss).backward()
            full(sentences(rank, step + left), None).backward()
        report = model.report()
        assert (report.syncs, len(report.late)) == (step + 1, 0)
        assert [name.split(".")[-3] for name in report.unused] == ["pooler"] * 2
        scaler.unscale_(optimizer)
        assert_gradients(module.parameters(), plain.parameters(), fp16)
        finish_step(optimizer, scaler)
    rank.assert_same_everywhere(module.parameters())


@on_ranks(2)
def test_a_cached_loss_trains_as_with_torch_ddp(rank):
    theirs = nn.parallel.DistributedDataParallel(encoder(), find_unused_parameters=True)
    models = {setup: gradbuf.DistributedDataParallel(encoder()) for setup in ("stock", "sharded")}
    for setup, model in [("stock", theirs), *models.items()]:
        optimizer, scaler = optimizer_and_scaler(model.parameters(), setup)
        loss = cached_loss(model, [6, BATCH][rank.index])
        for step in range(20):
            scaler.scale(loss(sentences(rank, step), None)).backward()
            finish_step(optimizer, scaler)
    for model in models.values():
        weights = (m.parameters() for m in (model, theirs, _encoder()))
        assert_same_training(rank, *weights, fp16=None)
