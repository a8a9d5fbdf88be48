
;
9

TS

K

NREADINGS
FILE
NUMBER0
*
TS¬¬
-:+
¬¬TSK"
N
N_SUM(
B"@

W

	
START


K
	

K

TOTAL


N_SUM
D"B

A.W	


W


A.K
	

K

A.TOTAL


TOTAL
;
9

TS

K

NREADINGS
FILE
NUMBER1
*
TS¬¬
-:+
¬¬TSK"
N
N_SUM(
B"@

W

	
START


K
	

K

TOTAL


N_SUM
D"B

B.W	


W


B.K
	

K

B.TOTAL


TOTAL
?B='

	
A.K

	
B.K
	
< „„"A.W*B.W
h"f
 
PART
2shared aggregate

W

	
START


X


A.TOTAL

Y


B.TOTAL
*
(

TTICKS
	GENERATOR
NUMBER2
*
T¼¼
"

A.T	


T
*
(

TTICKS
	GENERATOR
NUMBER3
*
T¼¼
"

B.T	


T
}B{5
	

A.T

	
+
	

B.T
	
=¼¼"A.T*B.T2.

	

A.T

	
+
	

B.T
Y"W

PART
2shared source

W

	
START


X
	

A.T

Y
	

B.T
;
9

TS

K

NREADINGS
FILE
NUMBER4
*
TS¼¼
>"<

A.TS



TS

A.K
	

K

A.N
	

N
;
9

TS

K

NREADINGS
FILE
NUMBER5
*
TS¼¼
>"<

B.TS



TS

B.K
	

K

B.N
	

N
˜B•]

	
A.N

	
B.N
	
= 

	
A.K

	
B.K
	
< 

AND ¼¼"A.TS*B.TS2


	
A.N

	
B.N
]"[

PART
2file read twice

W

	
START


X



A.TS

Y



B.TS
J
%b#

PART

W


X

Y