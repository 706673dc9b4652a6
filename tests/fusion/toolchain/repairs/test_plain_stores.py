"""A select in place stays a blend and a store."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion.cli import main


def test_a_guarded_carry_is_not_written_by_masked_stores(tmp_path, capsys):
    def function(x, rows):
        return lax.scan(lambda x, row: (jnp.where(row > row[0], row, x), None), x, rows)[0]

    source = tmp_path / "guarded.mlir"
    source.write_text(jax.jit(function).lower(np.ones(4096, "f"), np.ones((9, 4096), "f")).as_text())
    main(["emit", str(source), "--target", "avx2", "--stage", "asm"])
    assembly = capsys.readouterr().out
    assert "vblendv" in assembly and "maskmov" not in assembly
