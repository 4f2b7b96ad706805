// What Gradio's own controls get wrong for a form whose calls may write.
() => {
    const on = (kind, listener) => document.addEventListener(kind, listener, true);

    // A double click, or Enter pressed twice or held down, sends once. After an edit, the next press always counts.
    const REPEAT_MS = 700;
    let last = null;
    on("click", (event) => {
        const button = event.target.closest("button.sends");
        if (!button) return;
        const isRepeat = event.detail > 1 || (last?.button === button && event.timeStamp - last.time < REPEAT_MS);
        last = { button, time: event.timeStamp };
        if (isRepeat) event.stopPropagation();
    });
    for (const kind of ["input", "change"]) on(kind, () => (last = null));

    // Gradio takes either Enter or Shift+Enter in a text box to mean "submit", and drops the line break.
    for (const kind of ["keydown", "keypress"])
        on(kind, (event) => {
            if (event.key !== "Enter" || event.isComposing) return;
            if (event.target.closest("button.sends") && event.repeat) return event.preventDefault();
            if (!event.target.closest(".multiline, .enter-sends")) return;
            event.stopPropagation();
            if (event.target.closest(".multiline") || event.shiftKey) return;
            event.preventDefault();
            if (!event.repeat) event.target.closest("#form, #asking").querySelector("button.sends").click();
        });

    // Typing into a list replaces its value, and is not added to it.
    on("click", ({ target }) => target.matches("input[aria-expanded]") && target.select());

    // Shows the tick box for a line break at either end of a single line. entries.py has the same rule.
    on("input", ({ target }) => {
        if (!target.matches(".multiline textarea")) return;
        const isStray = target.value.includes("\n") && !target.value.trim().includes("\n");
        target.closest(".field").toggleAttribute("data-stray-break", isStray);
    });
}
