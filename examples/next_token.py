"""Ask for one token at a time. It uses the pool at $PROMPTMILL_BROKER, or else starts one."""

from promptmill.next_token import setup_model

infer_next_token = setup_model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokens = [504, 3575, 282, 4649, 314]  # "The capital of France is"
for step in range(5):
    tokens.append(infer_next_token(tokens, temperature=0.0, new_request=step == 0))
    print(tokens[-1])
