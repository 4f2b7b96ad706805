"""A form for one tool."""

from dataclasses import dataclass
from typing import Any

import gradio as gr

from crewai_mcp_toolbox import MCPClient, ToolSpec

from .board import Board, Job
from .calls import Call
from .entries import (
    LEFT_OUT,
    NO_CHOICE,
    EntryError,
    choices_for,
    read_choice,
    read_entry,
    takes_json,
    takes_text,
    ticks_for,
)
from .markup import as_text, printable, shorten
from .parameters import Parameter, arguments_of, as_json

# The next form takes a round trip to come. Until then, the last one must take no keys and no clicks.
HIDE_OTHER_FORMS = """(name) => {
    const style = window.formStyle ??= document.head.appendChild(document.createElement("style"));
    style.textContent = `#form:not(:has([data-tool="${CSS.escape(name ?? "")}"])) * { visibility: hidden !important }`;
}"""


@dataclass
class Field:
    parameter: Parameter
    box: gr.Dropdown | gr.Textbox
    ticks: gr.CheckboxGroup | None = None

    def read(self, form: dict[Any, Any]) -> Any:
        if isinstance(self.box, gr.Dropdown):
            return read_choice(self.parameter, form[self.box] or "")
        return read_entry(self.parameter, form[self.box] or "", form.get(self.ticks) or ())


def heading_of(parameter: Parameter, depth: int = 3) -> str:
    """Its name, type and description, and the same for the keys within it."""
    facts = [parameter.in_words(), "required" if parameter.required else "optional"]
    facts += [f"default {shorten(as_json(value), 100)}" for value in parameter.default]
    heading = f'<b>{as_text(parameter.name)}</b> <span class="detail">{as_text(" · ".join(facts))}</span>'
    keys = parameter.keys() or (parameter.items() or parameter).keys() if depth else []
    inner = "".join(f"<li>{heading_of(key, depth - 1 if len(keys) < 12 else 0)}</li>" for key in keys)
    return f"{heading}<div>{as_text(parameter.description)}</div>{inner and f'<ul>{inner}</ul>'}"


def add_field(parameter: Parameter) -> Field:
    bare: dict[str, Any] = {"show_label": False, "container": False, "interactive": True}
    # A box that is given no value keeps that of the last form's box in its place.
    box: dict[str, Any] = {"label": printable(parameter.name), "value": "", **bare}
    with gr.Column(elem_classes="field"):
        gr.HTML(heading_of(parameter), padding=False)  # not the box's own `info`, which Gradio reads as Markdown
        if not parameter.kinds:
            # Without allow_custom_value, Gradio shows what was typed and sends what was picked before.
            return Field(parameter, gr.Dropdown([NO_CHOICE, *choices_for(parameter)], allow_custom_value=True, **box))
        if takes_json(parameter):
            hint = printable(f"JSON, such as {shorten(as_json(parameter.example()), 200)}")
            return Field(
                parameter, gr.Textbox(lines=3, max_lines=20, placeholder=hint, elem_classes="multiline", **box)
            )
        if not takes_text(parameter):
            return Field(parameter, gr.Textbox(max_lines=1, placeholder="", elem_classes="enter-sends", **box))
        text = gr.Textbox(max_lines=12, placeholder="", elem_classes="multiline", **box)
        ticks = gr.CheckboxGroup(ticks_for(parameter), value=[], label="", elem_classes="ticks", **bare)
        return Field(parameter, text, ticks)


def add_description(name: str, words: str) -> None:
    gr.HTML(f'<div data-tool="{as_text(name)}">{as_text(words)}</div>', elem_id="description", padding=False)


def add_form(client: MCPClient, tool: ToolSpec, picker: gr.Dropdown, board: Board) -> None:
    add_description(tool.name, tool.description.strip())
    whole = arguments_of(tool.input_schema)
    free_form = not whole.keys() and any(
        shape.get("additionalProperties", False) is not False for shape in whole.shapes
    )
    fields = [add_field(parameter) for parameter in ([whole] if free_form else whole.keys())]

    def call(form: dict[Any, Any]) -> Job:
        try:
            if form[picker] != tool.name:  # another name was typed, and its form has not come yet
                raise EntryError(f"This form was for {tool.name}, but the tool is now {form[picker]}.")
            values = {field.parameter.name: field.read(form) for field in fields}
        except EntryError as error:
            refused = Job(tool.name)
            refused.fail(f"Nothing was sent. {error}")
            return refused
        given = {name: value for name, value in values.items() if value is not LEFT_OUT}
        return Call(client, tool.name, given.get(whole.name, {}) if free_form else given)

    inputs = {each for field in fields for each in (field.box, field.ticks) if each is not None}
    board.start_on(gr.Button("Call", variant="primary", elem_classes="sends"), call, {picker, *inputs})
