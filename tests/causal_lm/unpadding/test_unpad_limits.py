"""Models and batches for which joining the rows would change the result."""

import peft
import torch
import transformers
from transformers.integrations.neftune import activate_neftune

from accel_ext.causal_lm import sequence_logprobs, unpad
from tests.causal_lm.unpadding.test_unpad import assert_same_loss, batch_of, inner_of, make_step
from tests.support import accelerator_on, assert_same, tiny_config, tiny_lm


class Penalised(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids, attention_mask, output_hidden_states=True, **kwargs)
        if output.loss is not None:
            output.loss = output.loss + output.hidden_states[1].square().mean()
        return output


def test_a_term_that_the_model_adds_to_its_loss():
    assert_same_loss(Penalised(tiny_config(initializer_range=0.1)), batch_of("right"))


def test_activated_lora_and_neftune_act_on_whole_rows():
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2])
    batch, noisy = batch_of("right", lengths=[9, 12, 29]), tiny_lm()
    batch["input_ids"][:, 3:5] = torch.tensor([1, 2])
    assert_same_loss(peft.get_peft_model(tiny_lm(initializer_range=0.1), config), batch)
    activate_neftune(noisy, 5.0)
    assert inner_of(unpad(noisy, batch))["input_ids"].shape == (3, 29)


def test_an_encoders_states_that_happen_to_have_the_rows_length():
    model = tiny_lm("gpt2", add_cross_attention=True, initializer_range=0.1)
    assert_same_loss(model, {**batch_of("right"), "encoder_hidden_states": torch.randn(4, 29, 32)})


def test_attention_in_both_directions_keeps_the_tails():
    assert_same_loss(
        tiny_lm("gemma3_text", use_bidirectional_attention=True, initializer_range=0.1), batch_of("no mask")
    )


def test_filler_is_a_real_token_since_a_padding_token_may_have_no_embedding():
    assert inner_of(unpad(tiny_lm(), batch_of("right", lengths=[9, 29])))["input_ids"].all()


def test_evaluating_another_loss_does_not_take_the_steps_own_preparation():
    def per_example(model, batch):
        return -sequence_logprobs(model, batch).mean()

    model, batch = tiny_lm(), batch_of("right")
    assert_same(make_step(model, "eager").evaluate(batch, per_example).loss, per_example(model, batch), 1e-5)


def test_a_collator_may_unpad():
    model = tiny_lm()
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: unpad(model, batch_of("right")))
    (batch,) = accelerator_on().prepare(loader)
    assert len(inner_of(batch)["input_ids"]) == 1
