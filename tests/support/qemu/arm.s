// Reads records of a (16 bytes), b (16) and c (16) from standard input. For each, writes what
// BFMMLA and then BFDOT make of them.
        .arch armv8.6-a+bf16
        .global _start
_start: sub     sp, sp, #48
next:   mov     x0, #0
        mov     x1, sp
        mov     x2, #48
        mov     x8, #63                 // read
        svc     #0
        cmp     x0, #48
        b.ne    done
        ld1     {v0.16b-v2.16b}, [sp]
        mov     v3.16b, v2.16b
        bfmmla  v2.4s, v0.8h, v1.8h
        bfdot   v3.4s, v0.8h, v1.8h
        st1     {v2.16b-v3.16b}, [sp]
        mov     x0, #1
        mov     x2, #32
        mov     x8, #64                 // write
        svc     #0
        b       next
done:   mov     x8, #93                 // exit, with the bytes left over as the status
        svc     #0
