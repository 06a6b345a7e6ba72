"""robosuite's control step for operational space control (OSC), with identical results and less computation."""

from typing import Any

import numpy as np

SUBSTEP_COUNT = 25  # Physics steps in one control step.
OBSERVATION_SUBSTEP = 23  # The stock environment samples its observations in this physics step, not in the last.


class OscStepper:
    """Steps a robosuite `robot`. Contacts are computed once in each physics step, instead of three times."""

    def __init__(self, robot: Any) -> None:
        import mujoco

        self.mujoco = mujoco
        self.robot = robot
        self.model = robot.sim.model._model
        self.data = robot.sim.data._data
        self.grip_site_id = self.model.site(robot.controller.eef_name).id
        self.qpos_indices = np.array(robot.controller.qpos_index)
        self.qvel_indices = np.array(robot.controller.qvel_index)
        self.arm_actuator_ids = np.array(robot._ref_joint_actuator_indexes)
        self.torque_limits = robot.torque_limits
        self.finger_actuator_ids = np.array([self.model.actuator(name).id for name in robot.gripper.actuators])
        minimum, maximum = self.model.actuator_ctrlrange[self.finger_actuator_ids].T
        self.finger_control_center = 0.5 * (maximum + minimum)
        self.finger_control_scale = 0.5 * (maximum - minimum)
        self.jacobians = np.zeros((2, 3, self.model.nv))
        self.mass_matrix = np.zeros((self.model.nv, self.model.nv))
        self.arm_submatrix = np.ix_(self.qvel_indices, self.qvel_indices)

    def _solve_constraints(self) -> None:
        """Runs the stages of a forward pass after velocity. They must repeat, as each solve warm-starts the next."""
        self.mujoco.mj_forwardSkip(self.model, self.data, self.mujoco.mjtStage.mjSTAGE_VEL, 1)

    def _update_controller(self, controller: Any) -> None:
        """Sets what `controller.update` sets, without its forward pass and its look-ups by name."""
        data = self.data
        linear_jacobian, angular_jacobian = self.jacobians
        self.mujoco.mj_jacSite(self.model, data, linear_jacobian, angular_jacobian, self.grip_site_id)
        self.mujoco.mj_fullM(self.model, self.mass_matrix, data.qM)
        controller.ee_pos = data.site_xpos[self.grip_site_id].copy()
        controller.ee_ori_mat = data.site_xmat[self.grip_site_id].reshape(3, 3).copy()
        controller.ee_pos_vel = linear_jacobian.dot(data.qvel)
        controller.ee_ori_vel = angular_jacobian.dot(data.qvel)
        controller.joint_pos = data.qpos[self.qpos_indices]
        controller.joint_vel = data.qvel[self.qvel_indices]
        controller.J_pos = linear_jacobian[:, self.qvel_indices]
        controller.J_ori = angular_jacobian[:, self.qvel_indices]
        controller.J_full = np.vstack([controller.J_pos, controller.J_ori])
        # The memory layout affects the rounding, so it must be robosuite's.
        controller.mass_matrix = np.asfortranarray(self.mass_matrix[self.arm_submatrix])
        controller.new_update = False

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Executes `action` (7,) for one control step. Returns qpos before and after OBSERVATION_SUBSTEP."""
        controller = self.robot.controller
        data = self.data
        for substep in range(SUBSTEP_COUNT):
            self.mujoco.mj_step1(self.model, data)
            self._solve_constraints()
            if controller.new_update:  # False just after a reset.
                self._solve_constraints()
                self._update_controller(controller)
            if substep == 0:
                controller.set_goal(action[:6])
            data.ctrl[self.arm_actuator_ids] = controller.run_controller().clip(*self.torque_limits)
            finger_action = self.robot.gripper.format_action(action[6:])
            data.ctrl[self.finger_actuator_ids] = self.finger_control_center + self.finger_control_scale * finger_action
            if substep == OBSERVATION_SUBSTEP:
                qpos_before = data.qpos.copy()
            self.mujoco.mj_step2(self.model, data)
            if substep == OBSERVATION_SUBSTEP:
                qpos_after = data.qpos.copy()
        return qpos_before, qpos_after
