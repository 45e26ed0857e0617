"""The page of `kernweave explain`, in a real browser."""

import contextlib
import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.networks import siglip_layers
from kernweave.cli import main
from kernweave.machine.target import host_architecture
from tests.helpers.dispatch_files import SAMPLE, needs_sample
from tests.helpers.layers import dense, encoder
from tests.helpers.nets import Net

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
PATIENCE_MS = 6_000  # a bound on a hang, and no measure of speed
GUTTER, AXIS_HEIGHT = 64, 18  # of the arena and the phases, in pixels
PAINTED_PIXELS = """canvas => {
    // Chromium warns of a canvas that is read again and again, so a copy is read.
    const pen = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    pen.drawImage(canvas, 0, 0);
    const {data} = pen.getImageData(0, 0, canvas.width, canvas.height);
    const places = [];
    for (let at = 0; at < data.length; at += 4) {
        const [r, g, b] = [data[at], data[at + 1], data[at + 2]];
        if (data[at + 3] > 120 && Math.max(r, g, b) - Math.min(r, g, b) > 80) {
            places.push([(at / 4) % canvas.width, Math.floor(at / 4 / canvas.width)]);
        }
    }
    return {count: places.length, last: places.at(-1)};
}"""
OPACITY = """(canvas, {x, y}) => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.drawImage(canvas, -Math.floor(x), -Math.floor(y));
    return pen.getImageData(0, 0, 1, 1).data[3];
}"""
KEEP_DRAWN_TEXT = """
    window.drawn = new Set();
    const {fillText} = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        drawn.add(text);
        fillText.call(this, text, ...place);
    };
"""


@dataclass
class Explained:
    path: Path
    report: dict

    @property
    def kernels(self):
        return self.report["kernels"]


def explained(folder, model, options=""):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    path = folder / "page.html"
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as stop:
        main(["explain", str(model), "-o", str(path), "--json", *options.split()])
    assert stop.value.code == 0
    return Explained(path, json.loads(out.getvalue()))


def two_layers():
    net = Net()
    return net.model(encoder(net, layers=2, heads=4, depth=16))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    options = "--shape b=1 --shape s=64 --threads 2 --rounds 3 --no-code"
    return explained(tmp_path_factory.mktemp("page"), two_layers(), options)


@pytest.fixture(scope="module")
def on_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    (folder / "small.toml").write_text('like = "ipu21"\ntiles = 12\nname = "<i>small</i>"')
    options = f"--target {folder / 'small.toml'} --precision fp8 --grid 24x64x32=3x2x1"
    return explained(folder, siglip_layers(1, 24, 32, 2, 64), options)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a page. None may raise an error, break its security policy or fetch anything."""
    problems = []
    context = browser.new_context(viewport={"width": 1440, "height": 1200}, offline=True)
    context.set_default_timeout(PATIENCE_MS)
    context.add_init_script(KEEP_DRAWN_TEXT)

    def open_page(made, fragment=""):
        page, address = context.new_page(), made.path.as_uri()
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("request", lambda x: x.url.startswith(address) or problems.append(x))
        page.goto(address + fragment)
        expect(page.locator("#detail > :first-child")).to_be_visible()
        return page

    yield open_page
    context.close()
    assert not problems


def rows(page):
    return page.locator("#rows .row")


def numbers_in_view(page):
    return [int(x) for x in page.locator("#rows .row > :first-child").all_text_contents()]


def expect_selected(page, made, number):
    title = f"#{number} {made.kernels[number]['kind']}"
    expect(page.locator("#detail h2 > span")).to_have_text(title)
    row = page.locator("#rows [aria-selected=true] > :first-child")
    expect(row).to_have_text(str(number))


def painted(page, canvas):
    return page.locator(canvas).evaluate(PAINTED_PIXELS)


def spot(page, canvas, made, phase, height):
    """The middle of a phase, where all are equally wide, at a share of the plot's height."""
    box = page.locator(canvas).bounding_box()
    x = GUTTER + (box["width"] - GUTTER) * (phase + 0.5) / len(made.report["phases"])
    return {"x": x, "y": (box["height"] - AXIS_HEIGHT) * (1 - height)}


def test_it_opens_on_the_slowest_kernel_with_every_plot_drawn(visit, measured):
    page, times = visit(measured), [kernel["time"] for kernel in measured.kernels]
    expect_selected(page, measured, times.index(max(times)))
    shown = [times[number] for number in numbers_in_view(page)]
    assert shown == sorted(times, reverse=True)[: len(shown)]
    expect(page.locator("#basis")).to_contain_text("Measured on")
    assert all(painted(page, x)["count"] > 100 for x in ("#roofline", "#arena", "#phases"))


def test_the_table_sorts_merges_and_follows_the_keys(visit, measured):
    page, kernels = visit(measured), measured.kernels
    for order in (sorted((x["flops"] for x in kernels), reverse=way) for way in (True, False)):
        page.get_by_role("button", name="Work").click()
        shown = [kernels[number]["flops"] for number in numbers_in_view(page)]
        assert shown == order[: len(shown)]
    page.locator("#heads button").first.click()
    rows(page).nth(2).click()
    page.keyboard.press("ArrowDown")
    expect_selected(page, measured, 3)
    page.keyboard.press("End")
    expect_selected(page, measured, len(kernels) - 1)
    page.get_by_label("Merge equal kernels").check()
    assert numbers_in_view(page) == sorted({kernel["first_alike"] for kernel in kernels})
    expect(page.locator("#rows")).to_contain_text("attention ×2")


def test_filters_narrow_the_table_and_fade_the_plots(visit, measured):
    page = visit(measured)

    def expect_shown(wanted):
        numbers = [number for number, kernel in enumerate(measured.kernels) if wanted(kernel)]
        assert 0 < len(numbers) < len(measured.kernels)
        expect(page.locator("#matches")).to_contain_text(f"{len(numbers)} of ")
        assert sorted(numbers_in_view(page)) == numbers

    page.keyboard.type("/softMAX node")
    expect_shown(lambda kernel: kernel["kind"] == "attention")
    rows(page).first.click()
    expect(page.locator("#detail mark").first).to_have_text("Softmax")
    faded = painted(page, "#arena")["count"]
    page.get_by_role("button", name="Clear filters").click()
    assert painted(page, "#arena")["count"] > 2 * faded
    page.locator("#kinds button", has_text="reduce").click()
    expect_shown(lambda kernel: kernel["kind"] == "reduce")
    page.locator("#kinds button", has_text="reduce").click()
    page.locator("#stops button", has_text="cannot reduce").click()
    expect_shown(
        lambda x: "REDUCTION_IN_EPILOGUE" in [y["joining"] for y in x["fusion"]["boundaries"]]
    )
    page.get_by_label("Search").fill("no such op")
    expect(page.locator("#rows")).to_have_text("No kernel matches.")


def test_a_click_in_any_view_selects_in_all(visit, measured):
    page, memory = visit(measured, "#1"), measured.report["memory"]
    expect_selected(page, measured, 1)
    page.get_by_label("Widths by time").uncheck()
    page.locator("#phases").click(position=spot(page, "#phases", measured, 9, 0.75))
    expect_selected(page, measured, 9)
    expect(page.locator("#tip")).to_contain_text("thread 0: busy for")

    block = next(x for x in memory["blocks"] if x["first"] == 4)
    height = (block["offset"] + block["bytes"] / 2) / memory["arena_bytes"]
    page.locator("#arena").click(position=spot(page, "#arena", measured, block["last"], height))
    expect_selected(page, measured, 4)
    expect(page.locator("#tip")).to_contain_text(f"offset {block['offset']:,}")

    boundary = measured.kernels[4]["fusion"]["boundaries"][0]
    card = page.locator("#detail .boundary").first
    for rule in ("joining", "uniting", "inlining"):
        expect(card).to_contain_text(measured.report["stops"][boundary[rule]])
    card.get_by_role("button").click()
    expect_selected(page, measured, boundary["reader"])
    assert page.url.endswith(f"#{boundary['reader']}")

    page.locator("#kinds button", has_text="attention").click()
    x, y = painted(page, "#roofline")["last"]
    page.locator("#roofline").click(position={"x": x, "y": y})
    expect(page.locator("#detail h2")).to_contain_text("attention")


def test_dragging_zooms_both_maps(visit, measured):
    page = visit(measured, "#0")
    page.get_by_label("Widths by time").uncheck()
    page.locator("#arena").hover(position=spot(page, "#arena", measured, 5, 0.5))
    page.mouse.down()
    page.locator("#arena").hover(position=spot(page, "#arena", measured, 7, 0.5))
    page.mouse.up()
    expect_selected(page, measured, 0)
    first_place = spot(page, "#phases", measured, 0, 0.5)
    page.locator("#phases").click(position=first_place)
    expect_selected(page, measured, 5)
    page.get_by_role("button", name="Show all").click()
    page.locator("#phases").click(position=first_place)
    expect_selected(page, measured, 0)


def test_light_and_dark(visit, measured):
    page = visit(measured)
    light, dark = "rgb(244, 245, 247)", "rgb(18, 21, 28)"
    expect(page.locator("body")).to_have_css("background-color", light)
    picture = page.locator("#arena").evaluate("canvas => canvas.toDataURL()")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    assert page.locator("#arena").evaluate("canvas => canvas.toDataURL()") != picture
    page.get_by_role("button", name="Light").click()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_narrow_window_does_not_scroll_sideways(visit, measured):
    page = visit(measured)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_another_processors_page_has_its_code_and_says_that_nothing_was_timed(visit, tmp_path):
    is_x86 = host_architecture() == "x86_64"
    target, instruction = ("aarch64", "fmla") if is_x86 else ("x86-64-v3", "vfmadd")
    net = Net()
    model = net.model(net.Relu(dense(net, net.input([16, 64]), 64, 64)))
    page = visit(explained(tmp_path, model, f"--target {target}"))
    expect(page.locator("#basis")).to_contain_text("No times were measured")
    expect(page.locator("#phases")).to_be_hidden()
    assert not re.search(r"\d [nµm]?s\b|/s\b", page.locator("main").inner_text())
    assert instruction not in page.content()
    page.get_by_role("button", name="Show code").click()
    expect(page.locator("#code pre")).to_contain_text(re.compile("^kernel_"))
    page.get_by_label("Function").select_option(index=1)
    expect(page.locator("#code pre")).to_contain_text(re.compile(f"^tile_.*{instruction}", re.S))
    page.keyboard.press("Escape")
    expect(page.locator("#code")).to_be_hidden()


def pinned_kernel(made):
    return [kernel["schedule"]["origin"] for kernel in made.kernels].index("pinned")


def test_the_phases_show_which_cores_work(visit, on_mesh):
    page, number = visit(on_mesh, "#0"), pinned_kernel(on_mesh)
    assert all(painted(page, x)["count"] > 100 for x in ("#roofline", "#arena", "#phases"))
    expect(page.locator("#phases-title")).to_have_text("Phases by tile")
    expect(page.locator("#figures")).to_contain_text("<i>small</i> 12 tiles")
    page.get_by_label("Widths by time").uncheck()
    phase = [x["kernel"] for x in on_mesh.report["phases"]].index(number)
    stages = on_mesh.report["phases"][phase]["stages"]
    assert [stage["kind"] for stage in stages] == ["exchange", "compute"]
    page.locator("#phases").click(position=spot(page, "#phases", on_mesh, phase - 0.25, 0.5))
    expect_selected(page, on_mesh, number)
    expect(page.locator("#tip")).to_contain_text(f"exchange: {stages[0]['time']:,} predicted")
    expect(page.locator("#detail")).to_contain_text("Schedulepinned")
    for core, load in enumerate(on_mesh.report["loads"][stages[1]["loads"]]):
        place = spot(page, "#phases", on_mesh, phase + 0.25, 1 - (core + 0.5) / 12)
        assert (page.locator("#phases").evaluate(OPACITY, place) > 0) == (load > 0)
    page.locator("#phases").hover(position=place)
    expect(page.locator("#tip")).to_contain_text(re.compile("tile 11: .*6 of 12 tiles take part"))


def test_every_cycle_on_a_mesh_page_is_called_predicted(visit, on_mesh):
    page, texts = visit(on_mesh, f"#{pinned_kernel(on_mesh)}"), []
    expect(page.locator("#basis")).to_contain_text("All cycles are predicted")
    page.locator("#kinds button", has_text="matmul").click()
    for canvas in ("#roofline", "#phases"):
        x, y = painted(page, canvas)["last"]
        page.locator(canvas).hover(position={"x": x, "y": y})
        expect(page.locator("#tip")).to_be_visible()
        texts.append(page.locator("#tip").inner_text())
    page.get_by_role("button", name="Show code").click()
    expect(page.locator("#code pre")).to_contain_text(re.compile("exchange.*call .*6 tiles", re.S))
    texts += [page.locator(x).inner_text() for x in ("#figures", "nav", "main", "#code")]
    texts.append("\n".join(page.evaluate("[...drawn]")))
    for text in (text.lower() for text in texts):
        assert text.count("cycle") == text.count("predicted cycle") > 0
        assert not re.search(r"\d [nµm]?s\b|/s\b|second|measured|\bnan\b|undefined", text)


def test_names_stay_text(visit, tmp_path):
    names = [
        "</script><script>alert(1)</script>",
        '<img src="x" onerror="alert(2)"><!--',
        "a\u2028b\u2029c ${alert(3)} $script &amp; `\\ 層",
        "__proto__",
    ]
    net = Net()
    x = net.input(["<i>rows</i>", 8], name=names[0])
    for name in names:
        x = net.Exp(net.MatMul(x, net.weight(8, 8)))
        net.nodes[-2].name = name
    path = tmp_path / "<u>model'&quot;.onnx"
    onnx.save(net.model(x), path)
    made = explained(tmp_path, path, "--shape <i>rows</i>=4 --rounds 1 --no-code")
    page = visit(made)
    expect(page.locator("h1")).to_have_text(str(path))
    expect(page.locator("#figures")).to_contain_text("<i>rows</i>")
    expect(page.locator("#inputs")).to_contain_text(names[0])
    page.get_by_label("Widths by time").uncheck()
    for number, name in enumerate(names):
        page.locator("#phases").click(position=spot(page, "#phases", made, number, 0.5))
        for place in ("#detail", "#tip", "#rows"):
            assert (
                name.replace("\u2028b\u2029", r"\u2028b\u2029")
                in page.locator(place).text_content()
            )
    page.get_by_label("Search").fill("<img")
    expect(rows(page)).to_have_count(1)
    assert page.locator("img, i, u").count() == 0 and page.locator("script").count() == 3


def test_a_raw_line_separator_in_a_name_is_kept(visit, tmp_path):
    net = Net()
    model = net.model(net.Exp(net.input([4], name="a\u2028\"b'")))
    page = visit(explained(tmp_path, model, "--no-measure"))
    assert "a\u2028\"b': float32[4]" in page.locator("#inputs").text_content()


def test_a_model_with_no_arithmetic_and_no_elements(visit, tmp_path):
    net = Net()
    page = visit(explained(tmp_path, net.model(net.Identity(net.input([0, 4]))), "--rounds 1"))
    assert not re.search("NaN|undefined|null|∞", page.locator("#page").inner_text())


@needs_sample
def test_the_whole_unet_stays_usable(visit, tmp_path):
    # In float32 and unmeasured, no weight is ever drawn.
    made = explained(tmp_path, SAMPLE, "--random-weights --precision f32 --no-measure --no-code")
    page, last = visit(made), len(made.kernels) - 1
    expect(page.locator("#figures")).to_contain_text("1,723")
    assert last > 1000 and made.path.stat().st_size < 1e6
    assert page.locator("*").count() < 1500  # so, far fewer elements than a row for each kernel
    page.locator("#heads button").first.click()
    page.keyboard.press("End")
    expect_selected(page, made, last)
    name = made.kernels[700]["fusion"]["sources"][0]
    page.get_by_label("Search").fill(name)
    assert 700 in numbers_in_view(page)
    page.get_by_role("gridcell", name="700", exact=True).click()
    expect(page.locator("#detail")).to_contain_text("Why fusion stopped")
    expect_selected(page, made, 700)
