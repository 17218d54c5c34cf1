"""Rendering just the part of a MuJoCo camera's frame that is read, at no more pixels than it needs."""

import atexit
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import mujoco
import numpy as np

from egopipe.sim.opengl import starting_renderer
from egopipe.sim.suite import View
from egopipe.sim.video import scaled

_MAX_GEOMS = 2000
_SUPERSAMPLING = 2  # smooths edges at half the cost of multisampling, in a software renderer
_MOST_SHRINKING = 3  # up to this, a view is rendered at the frame's own pixels


class _Assets:
    """A model's meshes and textures in OpenGL. Uploading them takes as long as rendering 30 frames."""

    def __init__(self, model: Any) -> None:
        self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)


_in_use: WeakValueDictionary[tuple[str, bool], _Assets] = WeakValueDictionary()
_recent: deque[_Assets] = deque(maxlen=2)  # these outlive their episodes, for the next of the same task


@cache
def _opengl(name: str) -> Any:
    """Return the process's one OpenGL context, which stays current."""
    with starting_renderer(name):
        context = mujoco.GLContext(1, 1)
        context.make_current()
    atexit.register(context.free)  # later, its library is gone
    return context


class CameraRenderer:
    """Renders the cameras of one model, whose whole frames are `side` pixels square.

    Models of one `scene_name` share their meshes and textures. `stock` is MuJoCo's own quality, with shadows,
    reflections and multisampling, which in software takes about ten times as long.
    """

    def __init__(self, model: Any, scene_name: str, side: int, stock: bool) -> None:
        self._model, self._side, self._stock = model, side, stock
        model.vis.global_.offwidth = model.vis.global_.offheight = side
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        if not stock:
            model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
            for flag in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
                self._scene.flags[flag] = 0
        _opengl("MuJoCo")
        if (assets := _in_use.get((scene_name, stock))) is None:
            assets = _in_use[scene_name, stock] = _Assets(model)
            _recent.append(assets)
        self._assets = assets

    def render(
        self,
        data: Any,
        camera: str,
        view: View,
        upside_down: bool = False,
        add_geoms: Callable[[Any], None] | None = None,
    ) -> np.ndarray:
        """Return a view of the upright frame.

        `upside_down` says that the camera is mounted so. `add_geoms` may add to the scene before it is drawn.
        """
        side, scene, context = self._side, self._scene, self._assets.context
        lens = mujoco.MjvCamera()
        lens.type, lens.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._model.camera(camera).id
        mujoco.mjv_updateScene(
            self._model, data, mujoco.MjvOption(), None, lens, mujoco.mjtCatBit.mjCAT_ALL, scene
        )
        if add_geoms:
            add_geoms(scene)

        # The view's edges, from -1 to 1 across the whole frame. OpenGL's y points up.
        left, right = (2 * x / side - 1 for x in (view.left, view.right))
        bottom, top = (1 - 2 * y / side for y in (view.bottom, view.top))
        if upside_down:
            left, right, bottom, top = -right, -left, -top, -bottom
        for eye in scene.camera:  # MuJoCo averages the two
            half = eye.frustum_top
            eye.frustum_bottom, eye.frustum_top = half * bottom, half * top
            eye.frustum_center, eye.frustum_width = half * (left + right) / 2, half * (right - left) / 2

        height, width = view.bottom - view.top, view.right - view.left
        if (
            not self._stock
            and height > _MOST_SHRINKING * view.height
            and width > _MOST_SHRINKING * view.width
        ):
            height, width = _SUPERSAMPLING * view.height, _SUPERSAMPLING * view.width
        pixels, viewport = np.empty((height, width, 3), np.uint8), mujoco.MjrRect(0, 0, width, height)
        # Each context has its own framebuffer, and MuJoCo draws into whichever was bound last.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(pixels, None, viewport, context)
        return scaled(pixels[:, ::-1] if upside_down else pixels[::-1], view)  # the rows come bottom first
