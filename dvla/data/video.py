"""Encodes RGB frames as H.264, and decodes MP4 videos by frame index.

A frame is a uint8 array of shape (height, width, 3).
"""

import bisect
import hashlib
import io
import os
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from dvla.data.disk_cache import DiskStore
from dvla.errors import UserError

COMMON_OPTIONS = {"preset": "veryfast", "threads": "1"}
DATASET_OPTIONS = {"crf": "16", "g": "2"}  # nearly lossless, with a keyframe every 2 frames for random access
PREVIEW_OPTIONS = {"crf": "24"}
SINGLE_FRAME_PERIOD_S = 1e-3  # assumed for a video with fewer than two frames


class VideoEncoder:
    """Encodes frames of `shape` into an MP4 file in memory.

    Args:
        shape: The shape of each frame.
        fps: The frame rate in Hz.
        is_preview: Whether to optimize for file size instead of for fidelity and random access.
    """

    def __init__(self, shape: tuple[int, ...], fps: int, is_preview: bool = False) -> None:
        quality_options = PREVIEW_OPTIONS if is_preview else DATASET_OPTIONS
        self._buffer = io.BytesIO()
        self._reformatter = VideoReformatter()
        self._is_finished = False
        self._container = av.open(self._buffer, "w", format="mp4")
        self._stream = self._container.add_stream("libx264", fps, quality_options | COMMON_OPTIONS)
        self._stream.codec_context.height = shape[0]
        self._stream.codec_context.width = shape[1]
        self._stream.codec_context.pix_fmt = "yuv420p"

    def add_frame(self, image: np.ndarray) -> None:
        """Encodes `image` as the next frame."""
        rgb_frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        yuv_frame = self._reformatter.reformat(rgb_frame, format="yuv420p", threads=1)
        self._container.mux(self._stream.encode(yuv_frame))

    def finish(self) -> bytes:
        """Flushes the encoder and returns the MP4 file. The call can be repeated."""
        if not self._is_finished:
            self._container.mux(self._stream.encode())
            self._container.close()
            self._is_finished = True
        return self._buffer.getvalue()


def encode_video(frames: Sequence[np.ndarray], fps: int, is_preview: bool = False) -> bytes:
    """Returns `frames` as an MP4 file. `VideoEncoder` describes the other arguments."""
    encoder = VideoEncoder(frames[0].shape, fps, is_preview)
    for frame in frames:
        encoder.add_frame(frame)
    return encoder.finish()


@lru_cache(32)
def _get_decoder(codec_name: str, extradata: bytes | None) -> tuple[Any, VideoReformatter]:
    """Returns a decoder and a reformatter, which all files with the same codec parameters share."""
    decoder = av.CodecContext.create(codec_name, "r")
    decoder.extradata = extradata
    decoder.thread_count = 1
    return decoder, VideoReformatter()


def _scan_packets(container: av.container.InputContainer, stream: av.VideoStream) -> np.ndarray:
    """Returns (packet count, 6) in decoding order: offset, size, PTS, is_keyframe, is_discard and CRC-32."""
    rows = (
        (packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard, zlib.crc32(packet))
        for packet in container.demux(stream)
        if packet.size and not packet.is_corrupt
    )
    return np.fromiter(rows, (np.int64, 6))


class VideoReader:
    """Decodes any frame of the MP4 file at `path`. It indexes the packets once, so a read bypasses the demuxer.

    PTS is the presentation timestamp, in units of the stream's time base.

    Attributes:
        fingerprint: A hash of the contents of all packets.
        frame_period_s: The median interval between frames.
    """

    def __init__(self, path: Path, disk_store: DiskStore) -> None:
        self.path = path
        try:
            with av.open(path, format="mp4") as container:
                stream = container.streams.video[0]
                packets = _scan_packets(container, stream)
                self._codec_name = stream.codec_context.name
                self._extradata = stream.codec_context.extradata
                self._time_base_s = float(stream.time_base or 0)
        except IndexError:
            raise UserError(f"{path} is missing or corrupt (it has no video stream)") from None
        except (av.FFmpegError, ValueError) as error:
            raise UserError(f"{path} is missing or corrupt ({getattr(error, 'strerror', error)})") from None
        offsets, sizes, packet_pts, is_keyframe, is_discard, checksums = packets.T

        presentation_order = np.argsort(packet_pts, kind="stable")
        frame_packets = presentation_order[is_discard[presentation_order] == 0]
        frame_pts = packet_pts[frame_packets]
        # Decoding starts at the last keyframe that is not presented after the frame, or else at the first packet.
        keyframe_packets = np.flatnonzero(is_keyframe)
        preceding_keyframe_counts = np.searchsorted(packet_pts[keyframe_packets], frame_pts, "right")
        start_packets = np.append(0, keyframe_packets)[preceding_keyframe_counts]

        self._packet_table = disk_store.append_array(np.stack([offsets, sizes, packet_pts], 1))
        self._frame_table = disk_store.append_array(np.stack([start_packets, frame_packets, frame_pts], 1))
        self.fingerprint = hashlib.sha256(checksums.tobytes()).digest()
        self.frame_period_s = SINGLE_FRAME_PERIOD_S
        if len(frame_pts) > 1:
            self.frame_period_s = float(np.median(np.diff(frame_pts))) * self._time_base_s

    def __len__(self) -> int:
        return self._frame_table.shape[0]

    def read_times(self, start: int, stop: int) -> np.ndarray:
        """Returns the presentation times of frames `start` to `stop`, in seconds."""
        return self._frame_table.read(start, stop)[:, 2] * self._time_base_s

    def find_frame(self, time_s: float) -> int:
        """Returns the index of the first frame at or after `time_s`, with a tolerance of half a frame period."""
        earliest_s = time_s - self.frame_period_s / 2
        return bisect.bisect(range(len(self)), earliest_s, key=lambda index: self.read_times(index, index + 1)[0])

    def read_frame(self, frame_index: int) -> np.ndarray:
        """Decodes the frame at `frame_index` in presentation order. Raises UserError if it is corrupt."""
        start_packet, frame_packet, frame_pts = self._frame_table.read(frame_index, frame_index + 1)[0].tolist()
        try:
            decoder, reformatter = _get_decoder(self._codec_name, self._extradata)
        except ValueError:
            raise UserError(f"{self.path} has the codec {self._codec_name}, which PyAV cannot decode") from None
        matching_frames = []
        try:
            with self.path.open("rb", buffering=0) as file:
                for offset, size, packet_pts in self._packet_table.read(start_packet, frame_packet + 1).tolist():
                    packet = av.Packet(os.pread(file.fileno(), size, offset))
                    packet.pts = packet_pts
                    matching_frames += [frame for frame in decoder.decode(packet) if frame.pts == frame_pts]
            if not matching_frames:  # The decoder still buffers the frame, and None drains it.
                matching_frames = [frame for frame in decoder.decode(None) if frame.pts == frame_pts]
            return np.asarray(reformatter.reformat(matching_frames[0], format="rgb24", threads=1).to_ndarray())
        except (av.FFmpegError, IndexError):
            raise UserError(f"frame {frame_index} of {self.path} is corrupt") from None
        finally:
            decoder.flush_buffers()
