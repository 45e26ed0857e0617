"""A chat template renders as in transformers, and cannot use much time or memory."""

import _thread
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kernweave.generation.template import costs, fuel, render
from kernweave.support.errors import ModelError

ARGUMENTS = {"city": "Zürich <'x'>", "n": 3, "x": 2.0, "small": 1e-7, "l": [True, None, {}]}
MESSAGES = [
    {"role": "user", "content": "\x1c Hi,\tthere \n"},
    {"role": "assistant", "content": "<think>a</think>b", "arguments": ARGUMENTS},
]
NAMES = "{% set s = messages[0].content %}{% set d = messages[1].arguments %}"
EXPRESSIONS = [
    "[none, true, 2.0, (1,), d, missing, d.missing is defined, d.items is mapping]",
    "none ~ true ~ d.x ~ d.l ~ missing ~ s",
    "s.strip(), s.rstrip('\n '), s.split(), s.rsplit(',', 1), s.splitlines(), s.partition(',')",
    "s.replace('i', 'ii'), s.title(), s.startswith(('a', '\x1c')), s.find('t'), s.expandtabs(3)",
    "s.center(20, '*'), '7'.zfill(3), '-'.join(d), '-'.join(d | map('upper')), s[::-1], s[2:4]",
    "'{} {x:>5.1f} {0[n]}'.format(d, x=1), '{n}'.format_map(d), '%s %03d' % (s, 4)",
    "'%(n)s' | format(**d), d.get('n'), d.get('z', 1), d.keys() | list, d.items() | list",
    "d | tojson, d | tojson(true), d | tojson(indent=2, sort_keys=true, separators=(',', ':'))",
    "s | trim, s | indent(2, true), s | replace('H', 1), s | e, s | wordcount, s | truncate(9)",
    "messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ')",
    "messages | map(attribute='role') | reverse | first, d | sort, d | dictsort, d | length",
    "[3, 1, 3] | unique | list, [[1], [2]] | sum(start=[]), range(5) | batch(2, 0) | list",
    "messages | groupby('role'), [1, 2] | max, 2.567 | round(2), '12' | int, missing | default(1)",
    "'n' in d, 3 in d.values(), 'N' in d | map('upper'), 1 < d.n <= 3, d != {}, 7 is odd",
    "7 // -2, -7 % 3, 2 ** 70, 1 / 4, 'ab' * 2, [1] + [2], d.n - 1, tools is none",
    "dict(d, z=1), dict.fromkeys('ab', 0), dict([(1, 2)]), {(1, 2): 3}[1, 2], namespace(a=1)",
    "[] | select is iterable, [] | select is sequence, true if [] | select",
    "'<' | safe + '<', '<' | safe ~ '<', strftime_now('%%')",
]
STATEMENTS = [
    "{% for m in messages if m.role %}{{ loop.length ~ loop.cycle(1, 2) }}{% else %}-{% endfor %}",
    "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n > 2 %}{% break %}{% endif %}"
    "{{ n }}{{ loop.changed(n) }}{{ loop.previtem }}{% endfor %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
    "{% set n = namespace(s='') %}{% for k in d %}{% set n.s = n.s + k %}{% endfor %}{{ n.s }}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ caller() if caller }}{% endmacro %}"
    "{{ f(*[1]) }}{% call f(3, b=4) %}c{% endcall %}",
    "{% set x | upper %}a{{ s }}{% endset %}{{ x }}{% filter trim %} b {% endfilter %}",
    "{% generation %}{% set s = 1 %}{{ s }}{% endgeneration %}{{ s }}",
    "a\n  {% if true %}\n  b {#- c #}\n  {%+ endif -%}\n d {{- 1 }}\n",
    "{% set c = cycler(1, 2) %}{% set j = joiner() %}{{ j(), c.next(), j(), c.next() }}",
    "{% autoescape true %}{{ '<' }}{{ d.city ~ '<b>' | safe }}{{ d }}{% endautoescape %}",
]


@pytest.mark.parametrize("text", ["{{ " + x + " }}" for x in EXPRESSIONS] + STATEMENTS)
def test_a_template_renders_as_in_transformers(text):
    (want,), _ = render_jinja_template([MESSAGES], chat_template=NAMES + text)
    assert render(NAMES + text, {"messages": MESSAGES}) == want


def repeating(change, start="'a'", then="", turns=99):
    """A template that sets `n.x` to `start`, and then to `change` in each turn of a loop."""
    loop = f"{{% for _ in range({turns}) %}}{{% set n.x = {change} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{then}"


VAST = [
    "'a' * 10 ** 10",
    "10 ** 10 * [1]",
    "9 ** (9 ** 99)",
    "'a' | center(10 ** 10)",
    "'a'.ljust(10 ** 10)",
    "'\t'.expandtabs(10 ** 9)",
    "'a' | indent(width=10 ** 10)",
    "'%9999999999s' % 1",
    "'%((a))9999999999s' | format(**{'(a)': 1})",
    "'%9999999999d' is odd",
    "'{:9999999999}'.format(1)",
    "('{0}' * 9999).format(wide)",
    "wide.replace('a', wide)",
    "[wide] | map('replace', '', wide) | list",
    "wide.join(range(9999) | map('string'))",
    "range(9999) | join(wide)",
    "[[1]] | tojson(indent=10 ** 10)",
    "([1] * 9999) | tojson(separators=(wide, ''))",
    "[1] | batch(10 ** 10, 0) | list",
    "[1] | slice(10 ** 10) | list",
    "1 | round(-(10 ** 10))",
    "([[1] * 99] * 999) | sum(start=[])",
    "[wide] * 9999",
    "raise_exception([wide] * 9999)",
    "strftime_now(wide)",
    "wide.strip('b' * 99999 + 'a')",
]
NESTED = {"change": "(n.x,)", "start": "()", "turns": 9999}
SHARED = {"change": "(n.x, n.x)"}
USES = ["n.x", "n", "{n.x: 1}", "{}[n.x]", "{}.get(n.x)", "n.x in {}", "[n.x] | select | unique"]
GREEDY = [
    *("{% set wide = 'a' * 99999 %}{{ " + x + " }}" for x in VAST),
    *(repeating(x) for x in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x] | join", "n.x | tojson")),
    repeating("n.x + n.x", "[1]"),
    repeating("n.x * n.x", "3"),
    repeating("[n.x, wide[1:]]", turns=9999).replace("{%", "{% set wide = 'a' * 9999 %}{%", 1),
    *(repeating(then="{{ " + use + " }}", **how) for use in USES for how in (NESTED, SHARED)),
    "{% set n = namespace() %}{% set n.x = n %}{{ n }}",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% for a in 'ab' recursive %}{{ loop('ab') if loop.depth < 20 }}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(20) }}",
    "{% set x %}{% for a in range(9999) %}" + "a" * 9999 + "{% endfor %}{% endset %}",
    "{% set s = 'a' * 99999 %}{% for a in range(9999) %}{% set t = s | upper %}{% endfor %}",
    "{% set s = 'a' * 99999 %}{% for a in range(9999) %}{% set t = 'ab' in s %}{% endfor %}",
    "{% for a in range(999) %}{% set t = cycler(*range(99999)) %}{% endfor %}",
]


@pytest.mark.parametrize("text", GREEDY, ids=lambda text: text[-70:])
def test_a_greedy_template_is_stopped_before_it_takes_much_memory(monkeypatch, text):
    monkeypatch.setattr(fuel, "MOST_TEMPLATE_STEPS", steps := 150_000)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="and the limit is"):
            render(text, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * steps * fuel.COPIED_PER_STEP


@pytest.mark.parametrize(
    "change", ["[n.x]", "n.x | select", "namespace(x=n.x)", "{1: n.x}.items()"]
)
def test_a_deeply_nested_value_is_freed_without_a_crash(change):
    assert render(repeating(change, "[]", "done", turns=99_999), {}) == "done"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ 'a' | wordwrap }}", "the filter 'wordwrap', which is not supported"),
        ("{{ lipsum(10 ** 9) }}", "the function 'lipsum', which is not supported"),
        ("{{ (1).to_bytes(10 ** 10, 'big') }}", "the method 'to_bytes', which is not supported"),
        ("{{ '%*d' % (10 ** 10, 1) }}", "width from an argument"),
        ("{{ '{:{}}'.format(1, 10 ** 10) }}", "width from an argument"),
        ("{% for a in 'ab' %}{{ loop | join }}{% endfor %}", "a LoopContext as data"),
    ],
)
def test_an_operation_of_unknown_cost_is_refused_by_name(text, message):
    with pytest.raises(ModelError, match=message):
        render(text, {})


def test_only_the_documented_filters_lack_a_cost():
    jinja = jinja2.Environment()
    refused = {"pprint", "striptags", "urlize", "wordwrap", "xmlattr"}
    assert jinja.filters.keys() - costs.FILTERS.keys() == refused
    assert jinja.tests.keys() <= costs.TESTS.keys()


@pytest.mark.parametrize("tag", ["include path", "extends path", "import path as x"])
def test_a_template_reads_no_files(tmp_path, tag):
    (path := tmp_path / "other.jinja").write_text("text")
    with pytest.raises(TypeError, match="no loader"):
        render("{% " + tag + " %}", {"path": str(path)})


@pytest.mark.parametrize("call", ["''.__class__.mro()", "d.clear()", "dict.clear(d)"])
def test_a_template_reaches_no_internals_and_changes_no_argument(call):
    with pytest.raises(jinja2.TemplateError):
        render("{{ " + call + " }}", {"d": {"a": 1}})


def test_ctrl_c_stops_a_template(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may be ignoring it
    monkeypatch.setattr(fuel, "MOST_TEMPLATE_STEPS", 1 << 28)
    text = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        render(text, {})


def test_each_rendering_has_its_own_fuel(monkeypatch):
    monkeypatch.setattr(fuel, "MOST_TEMPLATE_STEPS", 150_000)
    text = repeating("n.x + 1", "0", "{{ n.x }}", turns=9000)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: render(text, {}), range(6))) == {"9000"}


def test_a_debugger_or_a_coverage_tool_keeps_its_trace_function():
    files, earlier = set(), sys.gettrace()
    sys.settrace(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        render("{{ x }}", {"x": 1})
    finally:
        sys.settrace(earlier)
    assert "<template>" in files
