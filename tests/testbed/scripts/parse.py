"""Runs inside an image: give each argv on stdin to a real parser, and print what it made."""

import argparse
import contextlib
import io
import json
import sys


def vllm():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    # A CUDA build finds no device here, and the parser asks the platform for its defaults.
    vllm.platforms.current_platform = CpuPlatform()
    try:
        from vllm.entrypoints.common.cli_args import make_arg_parser
    except ImportError:  # where the release that runs on CPU has it
        from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    return lambda argv: parser.parse_args(["serve", *argv])


def sglang():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(prog="sglang")
    ServerArgs.add_cli_args(parser)
    return parser.parse_args


def vllm_router():
    from vllm_router.launch_router import parse_router_args

    return parse_router_args


def sglang_router():
    from sglang_router.launch_router import parse_router_args

    return parse_router_args


def attempt(parse, argv):
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return {"args": vars(parse(argv))}
    except SystemExit:
        return {"error": complaint.getvalue().rpartition("error: ")[2].strip()}
    except Exception as problem:
        return {"error": f"{type(problem).__name__}: {problem}"}


parse = globals()[sys.argv.pop().replace("-", "_")]()
results = [attempt(parse, argv) for argv in json.load(sys.stdin)]
print("\n" + json.dumps(results, default=str))
