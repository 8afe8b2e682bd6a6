"""Draws the frames of watch.py's film. Only what moves is drawn again for each."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

MOST_BARS = 18
LONGEST_PAST = 120  # steps that the charts show
BLUE, ORANGE, GREY = "#1f6fb4", "#f08a1c", "#b9c3cc"


class Film(NamedTuple):
    """An episode's numbers: T steps, A actions, U recurrent units."""

    title: str
    bars_title: str
    names: list[str]  # (A,)
    actions: np.ndarray  # (T,) which bar was chosen, or (T, A) if they are continuous
    bars: np.ndarray  # (T, A)
    spreads: np.ndarray  # (T, A) or (T, 0)
    values: np.ndarray  # (T,) NaN if there is no critic
    returns: np.ndarray  # (T,) discounted, in the units of the values
    states: np.ndarray  # (T, U), where U may be 0
    scores: np.ndarray  # (T,) raw rewards before each step


def with_heat(picture: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """An RGB picture that glows where `heat`, of any size and from 0 to 1, is high."""
    heat = cv2.resize(heat, picture.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)
    glow = np.full_like(picture, (0, 220, 255))
    return cv2.blendLinear(glow, picture, 0.55 * heat, 1 - 0.55 * heat)


def limits(*series: np.ndarray) -> tuple[float, float]:
    low, high = (
        np.nanmin(np.concatenate(series, axis=None)),
        np.nanmax(np.concatenate(series, None)),
    )
    margin = 0.08 * (high - low) or 1
    return low - margin, high + margin


class Slide:
    def __init__(self, film: Film, captions: list[str], dpi: int) -> None:
        """There is a picture for each of `captions`."""
        self.film, self.figure = film, Figure((9.6, 5.4), dpi, layout="constrained")
        self.canvas = FigureCanvasAgg(self.figure)
        self.past = min(len(film.values), LONGEST_PAST)
        halves = self.figure.add_gridspec(1, 2, width_ratios=[0.8 if captions else 0.01, 1])
        rows = halves[0].subgridspec(len(captions) or 1, 1)
        self.frames = [self.figure.add_subplot(rows[i]) for i in range(len(captions))]
        for axes, caption in zip(self.frames, captions, strict=True):
            axes.set_title(caption, fontsize="medium")
            axes.set_axis_off()
        rows = halves[1].subgridspec(2 + bool(film.states.size), 1)
        bars, values, *states = (self.figure.add_subplot(rows[i]) for i in range(rows.nrows))
        self.heading = self.figure.suptitle(film.title, fontsize="large", parse_math=False)
        self.moving: list[Any] = [self.heading]
        self.add_bars(bars)
        self.add_values(values)
        for axes in states:
            self.add_states(axes)
        for axes in (values, *states):
            axes.set_xlim(-self.past, self.past // 3)
        (states or [values])[0].set_xlabel("steps from now")
        self.canvas.draw()  # which lays everything out
        self.figure.set_layout_engine("none")
        for artist in self.moving:
            artist.set_visible(False)
        self.canvas.draw()
        self.background = self.canvas.copy_from_bbox(self.figure.bbox)
        for artist in self.moving:
            artist.set_visible(True)

    def add_bars(self, axes: Any) -> None:
        film = self.film
        self.shown = np.arange(len(film.names))[:MOST_BARS]
        if film.actions.ndim == 1:  # the most used
            uses = np.bincount(film.actions, minlength=len(film.names))
            self.shown = np.sort(np.argsort(-uses, kind="stable")[:MOST_BARS])
        places, names = range(len(self.shown)), [film.names[i] for i in self.shown]
        self.bars = axes.bar(places, 0, color=BLUE, width=0.7)
        self.whiskers = axes.vlines(places, 0, 0, color="black", linewidth=2)
        self.moving += [*self.bars, self.whiskers]
        crowded = len(names) * max(map(len, "\n".join(names).split("\n"))) > 56
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(places, names, fontsize="x-small" if crowded else "small", **slant)
        extent = film.bars[:, self.shown]
        spread = film.spreads[:, self.shown] if film.spreads.size else 0
        axes.set_ylim(limits(extent - spread, extent + spread, np.zeros(1)))
        axes.set_xlim(min(-0.6, len(names) / 2 - 2), max(len(names) - 0.4, len(names) / 2 + 1))
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set_title(film.bars_title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)

    def add_values(self, axes: Any) -> None:
        (self.returns,) = axes.plot([], color=ORANGE, linewidth=2, label="return that followed")
        (self.values,) = axes.plot([], color=BLUE, linewidth=2, marker="o", markevery=[-1])
        if np.isfinite(self.film.values).any():
            self.values.set_label("predicted value")
        self.moving += [self.returns, self.values]
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set_ylim(limits(self.film.values, self.film.returns))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.96), ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)

    def add_states(self, axes: Any) -> None:
        """Each unit has its own scale, since slow ones stay close to 0."""
        states = self.film.states
        self.colours = colormaps["RdBu_r"](
            0.5 + 0.5 * states / (abs(states).max(axis=0) + 1e-9), bytes=True
        )
        extent = -self.past - 0.5, 0.5, 0, states.shape[1]
        self.states = axes.imshow([[0]], extent=extent, aspect="auto", interpolation="nearest")
        self.moving.append(self.states)
        axes.set_title("Recurrent state", fontsize="medium")
        axes.set(yticks=[], ylabel=f"{states.shape[1]} units")
        axes.spines[["top", "right"]].set_visible(False)

    def draw(self, t: int, pictures: list[np.ndarray]) -> np.ndarray:
        """The (H, W, 3) frame of step t."""
        film, first = self.film, max(t - self.past, 0)
        self.heading.set_text(f"{film.title}    step {t:,}    score {film.scores[t]:.5g}")
        heights = np.nan_to_num(film.bars[t, self.shown])  # an illegal action has no bar
        for bar, action, height in zip(self.bars, self.shown, heights, strict=True):
            bar.set_height(height)
            bar.set_color(BLUE if film.actions.ndim > 1 or action == film.actions[t] else GREY)
        if film.spreads.size:
            spreads = enumerate(zip(heights, film.spreads[t, self.shown], strict=True))
            self.whiskers.set_segments([[(i, y - dy), (i, y + dy)] for i, (y, dy) in spreads])
        steps = np.arange(first, min(t + self.past // 3 + 1, len(film.values)))
        self.returns.set_data(steps - t, film.returns[steps])
        self.values.set_data(np.arange(first - t, 1), film.values[first : t + 1])
        if film.states.size:
            recent = np.pad(
                self.colours[first : t + 1], [(self.past - t + first, 0), (0, 0), (0, 0)]
            )
            self.states.set_data(recent.swapaxes(0, 1))

        self.canvas.restore_region(self.background)
        for artist in self.moving:
            self.figure.draw_artist(artist)
        frame = cv2.cvtColor(np.asarray(self.canvas.buffer_rgba()), cv2.COLOR_RGBA2RGB)
        for axes, picture in zip(self.frames, pictures, strict=True):
            paste(picture, frame, axes.bbox)
        return frame


def paste(picture: np.ndarray, frame: np.ndarray, box: Any) -> None:
    """As large as fits in the box, which matplotlib measures from the bottom."""
    scale = min(box.height / picture.shape[0], box.width / picture.shape[1])
    height, width = (max(int(side * scale), 1) for side in picture.shape[:2])
    top = int(len(frame) - box.y1 + (box.height - height) / 2)
    left = int(box.x0 + (box.width - width) / 2)
    method = cv2.INTER_NEAREST if scale > 1 else cv2.INTER_AREA
    frame[top:, left:][:height, :width] = cv2.resize(picture, (width, height), interpolation=method)
