"""A LeRobot robot without hardware, whose joints go where they are told. LeRobot finds it by this name."""

from dataclasses import dataclass, field

from lerobot.robots import Robot, RobotConfig

from tests.support.lerobot_policies import JOINTS, moment

TICKS = []  # what the arm reported, and the action that it then got


@RobotConfig.register_subclass("stand_in_arm")
@dataclass
class StandInArmConfig(RobotConfig):
    joints: list[str] = field(default_factory=lambda: [JOINTS[n] for n in (2, 0, 5, 1, 3, 4)])
    camera: str = "top"
    ticks: int = 6  # after which it presses Ctrl-C


class StandInArm(Robot):
    config_class, name = StandInArmConfig, "stand_in_arm"
    is_connected = is_calibrated = True

    def __init__(self, config):
        self.config, self.id, self.robot_type, self.cameras = config, None, self.name, {}
        self.angles = dict.fromkeys(config.joints, 0.0) | dict(
            zip(JOINTS, moment(0, 0)[0].tolist(), strict=True)
        )
        TICKS.clear()

    @property
    def action_features(self):
        return dict.fromkeys(self.config.joints, float)

    @property
    def observation_features(self):
        cameras = dict.fromkeys(("wrist", self.config.camera, "spare"), (96, 128, 3))
        return {"load.pos": float} | self.action_features | cameras

    def get_observation(self):
        if len(TICKS) == self.config.ticks:
            raise KeyboardInterrupt
        top, wrist = (image.repeat(2, 0).repeat(2, 1) for image in moment(0, len(TICKS))[1].values())
        self.seen = self.angles | {
            "load.pos": 99.0,
            self.config.camera: top,
            "wrist": wrist,
            "spare": 0 * top,
        }
        return self.seen

    def send_action(self, action):
        TICKS.append((self.seen, action))
        self.angles = dict(action)
        return action

    def connect(self, calibrate=True): ...
    def disconnect(self): ...
    def calibrate(self): ...
    def configure(self): ...
