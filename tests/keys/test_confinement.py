"""What a tenant's request may make a worker open."""

import json

import pytest
from PIL import Image

from promptmill import Client, LoRARequest, RequestError
from promptmill.protocol.bodies import Body, pack, read_body
from promptmill.protocol.media import pack_image
from promptmill.worker.confinement import confine
from tests.support import sentences, wait_until

URL = "http://127.0.0.1:9/cat.png"
IMAGE = pack_image(Image.new("RGB", (1, 1)))


def chat(part, **options):
    return {"messages": [{"role": "user", "content": [part]}], "chat": options}


def http(url="/v1/chat/completions", **request):
    return {"task": "http", "url": url, "http_body": json.dumps(request)}


def body_of(fields):
    return Body(**{"params": pack({})} | fields)


NEED_A_GRANT = [
    ("lora-paths", {"prompt": "a", "lora": ("name", "/home/someone")}),
    ("media-urls", chat({"type": "image_url", "image_url": {"url": URL}})),
    ("media-urls", chat({"type": "image_url", "image_url": {"url": URL.encode()}})),
    ("media-urls", chat({"video_url": "file:///etc/hostname"})),
    ("media-urls", chat({"image_pil": URL})),
    ("media-urls", chat({"image_url": URL}, messages=[])),
    ("media-urls", {"prompt": "a", "multi_modal_data": {"image": "/etc/hostname"}}),
    ("media-urls", {"prompt": "a", "multi_modal_data": {"image": [IMAGE, [URL]]}}),
    ("media-urls", http(messages=chat({"audio_url": {"url": f" {URL}"}})["messages"])),
    ("media-urls", http("/v1/responses", input=[{"content": [{"type": "input_image", "image_url": URL}]}])),
    ("extensions", chat("a", chat_template="{{ 1 }}")),
    ("extensions", chat("a", chat_template_kwargs={"chat_template": "{{ 1 }}"})),
    ("extensions", chat("a", mm_processor_kwargs={"revision": "x"})),
    ("extensions", {"prompt": "a", "params": pack({"extra_args": {"kv_transfer_params": {"remote_host": "x"}}})}),
    ("extensions", http(kv_transfer_params={"remote_host": "x"})),
]
HARMLESS = [
    chat("a", documents=[{"source_url": URL}], tools=[{"properties": {"uuid": {"type": "string"}, "image": {}}}]),
    {"prompt": f"extra_args {URL}", "lora": ("any name", "/the/pools")},
    {"prompt": "a", "params": pack({"stop": ["extra_args"], "extra_args": None})},
    {"prompt": "a", "multi_modal_data": {"image": [IMAGE], "video": [IMAGE, {"backend": "opencv"}]}},
    chat({"image_url": {"url": "data:image/png;base64,AA=="}}, tools=[{"page_url": {"url": "string"}}]),
    chat({"image_pil": IMAGE}, chat_template_kwargs={"enable_thinking": False}),
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": {"page_url": URL}}}]}]},
]


@pytest.mark.parametrize(("grant", "fields"), NEED_A_GRANT)
def test_a_request_that_reaches_outside_needs_its_own_grant(grant, fields):
    with pytest.raises(RequestError, match=f"--tenant lab --allow {grant}"):
        confine(body_of(fields), "lab", {"lora-paths", "media-urls", "extensions"} - {grant}, ())
    confine(body_of(fields), "lab", [grant], ())


@pytest.mark.parametrize("fields", HARMLESS)
def test_a_request_that_carries_all_it_needs_is_left_as_it_is(fields):
    body = body_of(fields)
    confine(body, "lab", (), ["/the/pools"])
    assert body.model_copy(update={"cache_salt": None}) == body_of(fields)


def test_a_request_cannot_show_one_body_to_the_check_and_another_to_the_engine():
    with pytest.raises(RequestError, match="task http"):
        read_body(pack({"params": b""} | http() | chat({"image_url": URL}) | {"task": "generate"}))


@pytest.mark.parametrize("kind", ["image_url", "input_audio"])
def test_no_choice_of_salt_or_media_id_reaches_another_tenants_cache(kind):
    def salts(tenant, salt):
        body = body_of(
            http(cache_salt=salt, uuid="x", image=1, messages=[{"content": [{kind: None, "uuid": salt or ""}]}])
        )
        confine(body, tenant, (), ())
        request = json.loads(body.http_body)
        return {request["cache_salt"], request["messages"][0]["content"][0]["uuid"]}

    labs = salts("lab", None)
    assert labs == salts("lab", None)
    assert not any(labs & salts("shop", salt) for salt in (None, *labs))


def test_tenants_share_no_cached_prefix(farm):
    [prompt] = sentences(1, words=64)
    with Client(farm.address, key=farm.key("ann")) as ann, Client(farm.address, key=farm.key("bob")) as bob:
        cached = [client.generate(prompt)[0].num_cached_tokens for client in (ann, ann, bob)]
    assert cached[0] == cached[2] == 0 < cached[1]


def test_an_adapter_is_usable_once_the_operator_has_added_it_or_allowed_paths(farm, tmp_path):
    added, other = (LoRARequest(name, 1, tmp_path / name) for name in ("added", "other"))
    for adapter in (added, other):
        adapter.lora_path.mkdir()
    with Client(farm.address, key=farm.key("ann")) as ann, Client(farm.address, key=farm.key("admin")) as admin:

        def error(client, adapter):
            live, [stored] = (
                client.generate("a", lora_request=adapter),
                client.submit("a", lora_request=adapter).results(),
            )
            return {output.error and output.error.code for output in (*live, stored)}

        assert (error(ann, added), error(admin, other)) == ({"forbidden"}, {None})
        admin.add_lora(added)
        assert (error(ann, added), error(ann, other)) == ({None}, {"forbidden"})
        farm.folder.allow("lab", ["lora-paths"])
        wait_until(lambda: error(ann, other) == {None})
