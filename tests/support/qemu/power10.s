# Reads records of a (16 bytes), b (16) and c (64) from standard input. For each, writes what
# xvbf16ger2pp and then xvf16ger2pp make of them. On a little-endian machine the accumulator's
# rows are in reverse.
        .machine power10
        .abiversion 2

        .macro  update instruction, to
        lxv     3, 32(1)
        lxv     2, 48(1)
        lxv     1, 64(1)
        lxv     0, 80(1)
        xxmtacc 0
        \instruction 0, 32, 33
        xxmfacc 0
        stxv    3, \to(1)
        stxv    2, \to+16(1)
        stxv    1, \to+32(1)
        stxv    0, \to+48(1)
        .endm

        .global _start
_start: addi    1, 1, -224
next:   li      3, 0
        mr      4, 1
        li      5, 96
        li      0, 3                    # read
        sc
        cmpdi   3, 96
        bne     done
        lxv     32, 0(1)
        lxv     33, 16(1)
        update  xvbf16ger2pp, 96
        update  xvf16ger2pp, 160
        li      3, 1
        addi    4, 1, 96
        li      5, 128
        li      0, 4                    # write
        sc
        b       next
done:   li      0, 1                    # exit, with the bytes left over as the status
        sc
