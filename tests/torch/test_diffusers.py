import pytest
import torch

import bitlane.torch as bt

WIDTH = 32


@pytest.fixture
def twin_and_path(write_gguf):
    """A small FLUX transformer, in a quantized file and with the values that the file decodes to."""
    from diffusers import FluxTransformer2DModel

    twin = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 4, 8),
    )
    path, decoded = write_gguf(
        {
            name: (tensor, "F32" if tensor.ndim == 1 else "BF16" if tensor.shape[1] % 32 else "Q4_0")
            for name, tensor in twin.state_dict().items()
        },
        "flux",
    )
    twin.load_state_dict(decoded)
    return twin.eval(), path


@torch.no_grad()
def test_a_transformer_gives_the_output_of_its_dequantized_twin(twin_and_path, nmse):
    twin, path = twin_and_path
    with torch.device("meta"):
        model = type(twin).from_config(twin.config).eval()
    bt.load_into(model, path)
    assert torch.nn.Linear not in {type(layer) for layer in model.modules()}
    inputs = {
        "hidden_states": torch.randn(2, 9, 16),
        "encoder_hidden_states": torch.randn(2, 5, WIDTH),
        "pooled_projections": torch.randn(2, WIDTH),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(9, 3),
        "txt_ids": torch.zeros(5, 3),
    }
    assert nmse(model(**inputs).sample, twin(**inputs).sample) < 2e-4


def test_a_transformer_is_counted_and_saved_whole(twin_and_path, tmp_path):
    twin, path = twin_and_path
    model = bt.load_into(type(twin).from_config(twin.config), path)
    assert model.num_parameters() == twin.num_parameters()
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(type(twin).from_pretrained(tmp_path / "saved").state_dict(), twin.state_dict())


def test_the_example_makes_an_image(twin_and_path, run_example, tmp_path):
    import diffusers
    import PIL.Image
    import transformers

    twin, path = twin_and_path
    tokenizer = transformers.T5Tokenizer(model_max_length=16)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, shift_factor=0.0),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, intermediate_size=WIDTH)),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**sizes, d_ff=WIDTH)),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        transformer=twin,
    ).save_pretrained(tmp_path / "pipeline")
    out = tmp_path / "image.png"
    run_example(
        "diffusers_image.py", tmp_path / "pipeline", path, "--size=8", "--steps=2", "--device=cpu", "--out", out
    )
    image = PIL.Image.open(out)
    assert image.size == (8, 8)
    assert len(image.getcolors()) > 1
