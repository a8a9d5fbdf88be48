
4
2


TENTHS

KORDERS
FILE
NUMBER0
^"\

TENTHS



TENTHS

K
	

K
.
NES.TIME"



TENTHS
È
	
*
*
NES.TIME¸¸
2
0

AT

JPAYMENTS
FILE
NUMBER1
V"T

AT



AT

J
	

J
.

NES.TIME_1 


AT

CASTTOUNIXTS

*

NES.TIME_1¸¸
cBa#
	

K
	

J
	
= ¸¸"NES.TIME*
NES.TIME_12

	

K
	

J
F"D

START

	
START


TENTHS



TENTHS

AT



AT
!b
	
START



TENTHS

AT