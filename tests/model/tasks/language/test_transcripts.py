"""Speech recognisers are judged by how much of each transcript they keep."""

import copy
from functools import cache
from itertools import groupby

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tp_mtlasso as mtl
from tests.model.tasks.language.judging import SIZES, describe, judge, prune
from tests.networks import mlp
from tests.stock import noise


def share_kept(slim, dense):
    """Return the share of tokens that need no edit, by Levenshtein's recursion."""

    @cache
    def edits(a, b):
        if not a or not b:
            return len(a) + len(b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    pairs = [(tuple(a), tuple(b)) for a, b in zip(slim, dense, strict=True)]
    return 1 - sum(edits(*pair) for pair in pairs) / sum(max(map(len, pair)) for pair in pairs)


def recordings(count, seed):
    mask = torch.arange(200) < 200 - 17 * (torch.arange(count)[:, None] % 6)
    return {"input_values": noise(count, 200, seed=seed) * mask, "attention_mask": mask.long()}


def transcribe_singly(model, batch):
    for wave, mask in zip(*batch.values(), strict=True):
        top = model(wave[mask.bool()][None]).logits[0].argmax(1).tolist()
        yield [token for token, _ in groupby(top) if token != 3]


def test_a_ctc_model_is_judged_by_its_characters_without_the_padding():
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    config = hf.Wav2Vec2Config(
        **SIZES | {"vocab_size": 6, "pad_token_id": 3},
        **convolutions,
        feat_extract_norm="layer",
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    slim = copy.deepcopy(dense := hf.Wav2Vec2ForCTC(config).eval())
    verdict = prune(slim, recordings(64, 0), unseen := recordings(18, 1))
    kept = share_kept(*(transcribe_singly(model, unseen) for model in (slim, dense)))
    assert (verdict.task, verdict.measures[0].name) == ("transcripts", "characters")
    assert verdict.measures[0].value == pytest.approx(kept) and kept < 1


@pytest.mark.parametrize("arrange", [lambda y: y, lambda y: y.transpose(0, 1), lambda y: y.mT])
def test_a_character_may_move_in_time_but_a_blank_between_repeats_counts(arrange):
    def spell(*classes):
        return F.one_hot(torch.tensor([classes] * 3), 5).float()

    (model := nn.Linear(5, 5)).weight.data = 9 * torch.eye(5)
    x = spell(4, 1, 4, 1, 4, 4, 2, 4)  # Nothing names the blank, but it is the most frequent.
    schema = describe(model, x, "transcripts", lambda model, x: arrange(model(x)))
    moved, merged = spell(1, 1, 4, 4, 1, 2, 2, 2), spell(4, 1, 1, 1, 4, 4, 2, 4)
    assert judge(schema, arrange(moved), arrange(x), x)[0].grade == "close"
    assert judge(schema, arrange(merged), arrange(x), x)[1]["characters"].value == 2 / 3
    silence = arrange(spell(*[4] * 8))
    assert "transcribes anything" in judge(schema, silence, silence, x)[0].doubts[0]


def test_a_model_without_frames_is_refused():
    with pytest.raises(mtl.ArgumentError, match="samples, frames, characters"):
        describe(mlp(4, 8, 3), noise(20, 4), "transcripts")


PREFIX = [30, 31, 32, 33]  # the start, the language, the task, and "no timestamps"


def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **{"d_model": 16, "init_std": 0.5, "num_mel_bins": 4, "vocab_size": 34},
        **{"max_source_positions": 4, "max_target_positions": 12, "begin_suppress_tokens": None},
        **{"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 30},
    )
    model = hf.WhisperForConditionalGeneration(config).eval()
    model.generation_config = hf.GenerationConfig(
        **{"pad_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 30},
        **{"lang_to_id": {"<|en|>": 31}, "task_to_id": {"transcribe": 32}, "task": "transcribe"},
        **{"no_timestamps_token_id": 33, "suppress_tokens": PREFIX, "is_multilingual": True},
    )
    return model


def decode_by_hand(model, features):
    for x in features:
        text = list(PREFIX)
        while len(text) < 12 and text[-1] != 0:
            logits = model(x[None], decoder_input_ids=torch.tensor([text])).logits
            text.append(int(logits[0, -1, :30].argmax()))
        yield [token for token in text[4:] if token != 0]


def speech(count, seed, prefix):
    words = torch.randint(1, 30, (count, 6), generator=torch.Generator().manual_seed(seed))
    ids = torch.cat([torch.tensor([prefix] * count), words], 1)
    return {"input_features": noise(count, 4, 8, seed=seed), "decoder_input_ids": ids}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "prefix"), [(None, PREFIX), ("transcripts", PREFIX[:1])])
def test_whisper_is_judged_by_the_tokens_after_its_forced_prefix(task, prefix):
    slim, dense, unseen = whisper(), whisper(), speech(12, 1, prefix)
    verdict = prune(slim, speech(64, 0, prefix), unseen, task=task)
    ours, theirs = (list(decode_by_hand(m, unseen["input_features"])) for m in (slim, dense))
    identical = sum(a == b for a, b in zip(ours, theirs, strict=True)) / 12
    assert verdict.task == "transcripts" and share_kept(ours, theirs) < 1
    assert [m.name for m in verdict.measures] == ["tokens", "texts", "kl", "agreement"]
    assert [m.value for m in verdict.measures[:2]] == pytest.approx(
        [share_kept(ours, theirs), identical]
    )
    assert ("forced tokens" in " ".join(verdict.lines())) == (prefix != PREFIX)
