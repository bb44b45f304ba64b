"""The ways in which users of transformers reach Shapefuse, on a tiny Llama."""

import runpy
from pathlib import Path

import pytest
import torch

import shapefuse as sf

pytestmark = pytest.mark.parametrize("target", ["interpreter"], indirect=True)


@pytest.fixture
def hf(target):
    import transformers  # takes seconds

    return transformers


def tiny_llama(hf):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    return hf.LlamaForCausalLM(config)


@pytest.mark.parametrize("kind", [None, "Int8Linear", "Int4Linear"])
@torch.no_grad()
def test_the_example_streams_the_greedy_tokens(hf, kind):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/stream_text.py"))
    model, prompt = tiny_llama(hf), torch.tensor([3, 14, 15, 9])
    exact = model(prompt[None]).logits
    if kind:
        example["quantise"](model, example[kind])
        assert 0 < (model(prompt[None]).logits - exact).norm() < 0.4 * exact.norm()
    wanted = model.generate(prompt[None], max_new_tokens=8, do_sample=False)[0, 4:].tolist()
    assert list(example["stream"](model, prompt, 8)) == wanted


@pytest.mark.slow
def test_generate_takes_the_back_end(hf):
    model, prompt = tiny_llama(hf), torch.tensor([[3, 14, 15, 9]])
    config = hf.CompileConfig(backend="shapefuse")
    config._compile_all_devices = True  # by default, only on a GPU
    sf.reset_stats()
    got = model.generate(
        prompt, max_new_tokens=6, cache_implementation="static", compile_config=config
    )
    assert sf.stats()["traces"] and torch.equal(got, model.generate(prompt, max_new_tokens=6))


@pytest.mark.slow
def test_trainer_takes_a_model_that_is_compiled_in_place(hf, tmp_path):
    def trained(model):
        ids = torch.arange(48).view(8, 6)
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=3,
            use_cpu=True,
            optim="sgd",
            learning_rate=0.1,
        )
        hf.Trainer(
            model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids]
        ).train()
        return model.state_dict()

    model = tiny_llama(hf)
    model.compile(backend="shapefuse", dynamic=True)
    sf.reset_stats()
    torch.testing.assert_close(trained(model), trained(tiny_llama(hf)), atol=1e-4, rtol=1e-4)
    assert sf.stats()["traces"] >= 2
