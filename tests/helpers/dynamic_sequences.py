"""The operators on optionals and sequences, for a random model whose sizes come from data."""

from tests.helpers.dynamic_values import OPTIONAL, SEQUENCE, TENSOR, TensorMoves, Value, replaced


def _is_even(shape):
    """Whether all the items of a sequence have one shape."""
    return shape is not None and "*" not in shape


class SequenceMoves(TensorMoves):
    """A part of `DynamicGraph`, which has the methods that build branches and bodies."""

    # Optionals.

    def _wrapped(self, x):
        def absent():
            return Value(self.net.Optional(type=self._type(Value("", None))), x.shape, OPTIONAL)

        return self._branch(self._condition(x), lambda: self._as_kind(x, OPTIONAL), absent)

    def _filler(self, shape):
        """A constant that could be an item of this shape."""
        sizes = [n if isinstance(n, int) else 2 for n in shape or ()]
        array = self._number(self.net.rng.integers(-3, 4, sizes))
        return Value(self.net.constant(array), tuple(sizes))

    def _unwrapped(self, x):
        return self._branch(
            self.net.OptionalHasElement(x.name),
            lambda: Value(self.net.OptionalGetElement(x.name), x.shape),
            lambda: self._filler(x.shape),
        )

    # Sequences.

    def _construct(self, x):
        items = [x.name, self._unary(x).name][: self.rng.randint(1, 2)]
        return Value(self.net.SequenceConstruct(*items), x.shape, SEQUENCE)

    def _split(self, x):
        net, axis, form = self.net, self._axis(x), self.rng.choice(["rows", "step", "lengths"])
        if form == "rows":
            keeps = self.rng.randint(0, 1)
            name = net.SplitToSequence(x.name, axis=axis, keepdims=keeps)
            return Value(name, replaced(x.shape, axis, *[1] * keeps), SEQUENCE)
        if form == "step":
            split = 2 if self._chance(0.5) else net.Add(self._count(x, 2), 1)
        else:
            head = net.Min(size := self._size(x, axis), self._count(x, 2))
            split = net.Concat(self._listed(head), self._listed(net.Sub(size, head)), axis=0)
        name = net.SplitToSequence(x.name, split, axis=axis)
        return Value(name, replaced(x.shape, axis, "*"), SEQUENCE)

    def _position(self, x, spare=0):
        """A valid position, if the sequence has one."""
        net, length = self.net, self.net.SequenceLength(x.name)
        if self._chance(0.4):
            return self.rng.choice([0, -1][: 2 - spare])
        place = net.Min(self._count(x, 3), net.Add(length, spare - 1))
        return net.Sub(place, length) if not spare and self._chance(0.4) else place

    def _if_filled(self, x, then, otherwise):
        """Without the test, which is sometimes left out, only some feeds are valid."""
        if self._depth == 0 and self._chance(0.5):
            return then()
        return self._branch(self.net.Greater(self.net.SequenceLength(x.name), 0), then, otherwise)

    def _insert(self, x):
        item = self.rng.choice([y for y in self.visible if y.kind == TENSOR] or [None])
        if not item or (self._common(SEQUENCE, x.shape, item.shape) is None and self._chance(0.7)):
            item = self._filler(x.shape)
        position = self._position(x, 1) if self._chance(0.5) else None
        name = self.net.SequenceInsert(x.name, item.name, position)
        return Value(name, self._common(SEQUENCE, x.shape, item.shape), SEQUENCE)

    def _erase(self, x):
        def erased():
            position = self._position(x) if self._chance(0.6) else None
            return x._replace(name=self.net.SequenceErase(x.name, position))

        return self._if_filled(x, erased, lambda: x)

    def _item_shape(self, x):
        return x.shape and tuple(self._fresh() if n == "*" else n for n in x.shape)

    def _item(self, x):
        def item():
            return Value(self.net.SequenceAt(x.name, self._position(x)), self._item_shape(x))

        return self._if_filled(x, item, lambda: self._filler(x.shape))

    def _joined(self, x):
        if x.shape is None or x.shape.count("*") > 1:
            return None
        is_new = _is_even(x.shape) and (not x.shape or (len(x.shape) < 3 and self._chance(0.5)))
        axis = x.shape.index("*") if "*" in x.shape else self.rng.randrange(len(x.shape) + is_new)
        shape = (*x.shape[:axis], self._fresh(), *x.shape[axis + (not is_new) :])

        def joined():
            return Value(
                self.net.ConcatFromSequence(x.name, axis=axis, new_axis=int(is_new)), shape
            )

        return self._if_filled(x, joined, lambda: self._filler(shape))

    def _map(self, x):
        item = Value(self._fresh("item"), self._item_shape(x))
        body, (made,) = self._body(lambda: [self._as_tensor(self._chain(item))], item)
        shape = made.shape and tuple(n if isinstance(n, int) else "*" for n in made.shape)
        return Value(self.net.SequenceMap(x.name, body=body), shape, SEQUENCE)
