"""The HTML report in a browser's tab."""

VIEWS = ("summary", "modules", "memory", "steps", "timeline", "operators", "details")
_PAINTED = "async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }"


class Report:
    def __init__(self, tab):
        self.tab, self.path = tab, None
        self.complaints, self.requests = [], []
        tab.on("console", lambda message: self.complaints.append(message.text))
        tab.on("pageerror", lambda error: self.complaints.append(error.stack))
        tab.on("request", lambda request: self.requests.append(request.url))

    def reset(self, path):
        self.path, self.complaints, self.requests = path, [], []
        self.tab.set_viewport_size({"width": 1280, "height": 900})
        self.tab.emulate_media(color_scheme="light")

    def open(self, profile, view=None):
        profile.export_html(self.path)
        self.tab.goto(self.path.as_uri())
        return self.show(view or "summary")

    def settle(self):
        """Charts are drawn in the frame after the one that gives them a width."""
        self.tab.evaluate(_PAINTED)

    def press(self, *keys):
        for key in keys:
            self.tab.keyboard.press(key)

    def show(self, view):
        self.press(str(VIEWS.index(view) + 1))
        self.settle()
        return self.view(view)

    def view(self, name):
        panel = self.tab.locator(f"#view-{name}")
        assert panel.is_visible()
        return panel

    def texts(self):
        """Of every view."""
        return {view: self.show(view).inner_text() for view in VIEWS}


def cells(panel, table, title):
    """One column of a table, from the top."""
    grid = panel.locator(f'table[aria-label="{table}"]')
    place = grid.locator("th").all_inner_texts().index(title) + 1
    return grid.locator(f"td:nth-child({place})").all_inner_texts()
